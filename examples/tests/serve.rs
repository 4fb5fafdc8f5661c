//! Runs `serve` as a user would, beside a trainer in a third process.

mod programs;

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use hotrow::{BackendKind, Batch, Device, Placement, Precision, Sgd, Table, Tables, TablesBuilder, Tensor};
use serde_json::{Value, json};

const ROWS: usize = 500;
const FLUSHES: u64 = 200;
const TRAINER_STORE: &str = "HOTROW_TEST_TRAINER_STORE";
const PATIENCE: Duration = Duration::from_secs(60);

/// A process that is killed when the test ends.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn serve(folder: &Path, arguments: &str) -> Command {
    programs::command(env!("CARGO_BIN_EXE_serve"), folder, &format!("--port 0 {arguments}"))
}

struct Server {
    _process: Running,
    address: String,
    agent: ureq::Agent,
}

impl Server {
    fn start(folder: &Path, arguments: &str) -> Self {
        let mut process = Running(serve(folder, arguments).stdout(Stdio::piped()).spawn().unwrap());
        let mut lines = BufReader::new(process.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| line.strip_prefix("listening on ").map(String::from)).unwrap();
        assert!(address.starts_with("http://127.0.0.1:"), "{address}");
        let agent =
            ureq::Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(PATIENCE));
        Self { _process: process, address, agent: agent.build().into() }
    }

    fn post(&self, body: impl ToString) -> (u16, Value) {
        let request = self.agent.post(format!("{}/lookup", self.address)).content_type("application/json");
        answer(request.send(body.to_string()).unwrap())
    }

    fn model(&self, host: &str) -> (u16, Value) {
        answer(self.agent.get(format!("{}/model", self.address)).header("host", host).call().unwrap())
    }

    /// Reads every row of the trainer's tables, which must all be of one step, and returns that.
    fn step(&self) -> u64 {
        let (status, body) = self.post(json!({"ids": all_ids()}));
        assert_eq!((status, &body["shape"]), (200, &json!([ROWS, 8])), "{body}");
        let values = body["values"].as_array().unwrap();
        assert!(values.iter().all(|value| *value == values[0]), "a mix of flushes: {body}");
        values[0].as_f64().unwrap() as u64
    }

    /// Reads until it serves `wanted` or a later step, which it returns. It must never go back from `seen`.
    fn follow(&self, mut seen: u64, wanted: u64) -> u64 {
        let start = Instant::now();
        while seen < wanted {
            let step = self.step();
            assert!(step >= seen && start.elapsed() < PATIENCE, "step {step} after {seen}, on the way to {wanted}");
            seen = step;
        }
        seen
    }
}

fn answer(mut response: ureq::http::Response<ureq::Body>) -> (u16, Value) {
    (response.status().as_u16(), serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap())
}

fn all_ids() -> Vec<i64> {
    (0..4 * ROWS).map(|position| (position % ROWS) as i64).collect()
}

/// A table of each placement and a keyed one. The disk table is too large for a reader to bring into memory.
fn trained_tables(device: &Device, store: &Path) -> Tables {
    let tables = [
        Table::new("device", ROWS as u64, 2),
        Table::new("host", ROWS as u64, 2).placement(Placement::Host),
        Table::new("disk", 1 << 40, 2).placement(Placement::Disk),
        Table::keyed("keyed", 2),
    ];
    let builder =
        Tables::builder(device).store(store).cache_bytes(4000).host_cache_bytes(4000).optimizer(Sgd::new(1.0));
    tables.into_iter().fold(builder, |builder, table| builder.table(table.initial_bound(0.0))).build().unwrap()
}

/// Adds 1 to every weight and flushes, for each line of its input. Once that ends, it no longer waits.
fn train(store: &Path) -> ! {
    let device = Device::open(BackendKind::Cpu).unwrap();
    let mut tables = trained_tables(&device, store);
    let batch = Batch::one_hot(ROWS, &Tensor::vector(&device, &all_ids()).unwrap());
    let gradient = Tensor::upload(&device, &[-1.0; 8 * ROWS], &[ROWS, 8]).unwrap();
    loop {
        std::io::stdin().read_line(&mut String::new()).unwrap();
        let prefetched = tables.prefetch(&batch).unwrap();
        tables.backward(prefetched, &gradient).unwrap();
        tables.flush().unwrap();
    }
}

#[test]
fn it_sees_one_whole_flush_at_a_time_of_a_trainer_that_is_then_killed() {
    if let Some(store) = std::env::var_os(TRAINER_STORE) {
        train(store.as_ref());
    }
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::open(BackendKind::Cpu).unwrap());
    let store = folder.path().join("store");
    let start_trainer = || {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("it_sees_one_whole_flush").env(TRAINER_STORE, &store);
        Running(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    };
    trained_tables(&device, &store).flush().unwrap();
    let (mut trainer, server) =
        (start_trainer(), Server::start(folder.path(), "store --backend cpu --refresh-every 1ms"));
    assert_eq!((server.step(), &server.model("localhost").1["features"][2]["placement"]), (0, &json!("Disk")));
    let mut turns = trainer.0.stdin.take().unwrap();
    for flush in 1..=FLUSHES {
        writeln!(turns).unwrap();
        assert_eq!(server.follow(flush - 1, flush), flush);
    }
    // The trainer now flushes as fast as it can, and so deletes flushes while the server opens them.
    drop(turns);
    let mut seen = FLUSHES;
    for _kill in 0..3 {
        seen = server.follow(seen, seen + 15);
        drop(trainer);
        let last = trained_tables(&device, &store).steps().unwrap();
        assert_eq!((server.follow(seen, last), server.step()), (last, last));
        (seen, trainer) = (last, start_trainer());
        drop(trainer.0.stdin.take());
    }
}

#[test]
fn a_quantized_server_stays_level_with_a_trainer_through_1000_change_files() {
    let (folder, device, rng) =
        (tempfile::tempdir().unwrap(), Device::open(BackendKind::Cpu).unwrap(), &mut fastrand::Rng::with_seed(34));
    let tables = [
        Table::new("host", 40, 4).placement(Placement::Host),
        Table::new("disk", 1 << 40, 4).placement(Placement::Disk),
        Table::keyed("aging", 4).admit_after(2).expire_after(5),
        Table::keyed("full", 4).max_keys(10),
    ];
    let builder = Tables::builder(&device).store(folder.path().join("store")).cache_bytes(200).host_cache_bytes(200);
    let mut trained = tables.into_iter().fold(builder, TablesBuilder::table).optimizer(Sgd::new(0.1)).build().unwrap();
    let (model, changes) = (folder.path().join("model"), folder.path().join("changes"));
    std::fs::create_dir(&changes).unwrap();
    trained.save(&model).unwrap();
    let server =
        Server::start(folder.path(), "model --changes changes --precision int8 --backend cpu --refresh-every 1ms");
    let mut quantized =
        Tables::builder(&device).table(Table::new("rows", 160, 4).precision(Precision::Int8)).build().unwrap();
    for number in 1..=1000 {
        // The keys drift, so the request has some that have gone and some that are yet to come.
        let first_of = |table: i64| if table == 0 { 0 } else { number };
        let ids = Vec::from_iter((0..32).map(|position| first_of(position / 8) + rng.i64(15..35)));
        let batch = trained.prefetch(&Batch::one_hot(8, &Tensor::vector(&device, &ids).unwrap())).unwrap();
        let gradient = Vec::from_iter((0..128).map(|_| rng.f32() - 0.5));
        trained.backward(batch, &Tensor::upload(&device, &gradient, &[8, 16]).unwrap()).unwrap();
        trained.save_changes(changes.join(format!("{number}.safetensors"))).unwrap();
        let start = Instant::now();
        while server.model("localhost").1["steps"] != number {
            assert!(start.elapsed() < PATIENCE, "the server has not reached step {number}");
        }
        std::fs::remove_file(changes.join(format!("{number}.safetensors"))).unwrap();
        let asked = Vec::from_iter((0..160).map(|position| first_of(position / 40) + position % 40));
        let rows =
            trained.lookup(&Batch::one_hot(40, &Tensor::vector(&device, &asked).unwrap())).unwrap().read().unwrap();
        quantized.write_rows("rows", 0..160, &rows).unwrap();
        let served: Vec<f32> = serde_json::from_value(server.post(json!({"ids": asked})).1["values"].take()).unwrap();
        assert_eq!(served, quantized.read_rows("rows", 0..160).unwrap(), "at step {number}");
    }
    assert!(trained.key_stats("aging").unwrap().expiries > 100 && trained.key_stats("full").unwrap().evictions > 100);
}

fn save_model(path: &Path, first: f32) {
    let device = Device::open(BackendKind::Cpu).unwrap();
    let mut tables = Tables::builder(&device).table(Table::new("item", 100, 2)).build().unwrap();
    tables.write_rows("item", [7, 8], &[first, first, 2.0, 2.0]).unwrap();
    tables.save(path).unwrap();
}

#[test]
fn it_answers_from_a_checkpoint_on_each_backend() {
    let folder = tempfile::tempdir().unwrap();
    save_model(&folder.path().join("model"), 1.0);
    let backends = [BackendKind::Cpu, BackendKind::Wgpu, BackendKind::Cuda];
    for backend in backends.into_iter().filter(|&backend| programs::can_open(backend, "serve")) {
        let server = Server::start(folder.path(), &format!("model --precision int8 --backend {backend}"));
        let pooled = server.post(json!({"ids": [7, 8, 7], "offsets": [0, 2, 3], "weights": [1, 1, 0.5]}));
        assert_eq!(pooled, (200, json!({"shape": [2, 2], "values": [3.0, 3.0, 0.5, 0.5]})));
        let feature = json!({"table": "item", "rows": 100, "width": 2, "precision": "Int8", "placement": "Device"});
        assert_eq!(server.model("localhost:1"), (200, json!({"steps": 0, "pooling": "Sum", "features": [feature]})));
    }
}

#[test]
fn a_bad_request_or_a_bad_checkpoint_leaves_it_serving() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    save_model(&path, 1.0);
    let server = Server::start(folder.path(), "model --backend cpu --max-body 300 --max-values 10 --refresh-every 1ms");
    let first_value = || server.post(json!({"ids": [7]})).1["values"][0].as_f64().unwrap();
    std::fs::write(&path, "half a checkpoint").unwrap();
    for (body, status, says) in [
        (json!({"ids": [7, 100]}).to_string(), 400, "100"),
        (json!({"ids": [7, 8], "offsets": [0, 1]}).to_string(), 400, "offset"),
        (json!({"ids": [7], "weights": [1, 2]}).to_string(), 400, "weights"),
        (json!({"ids": [8], "weights": [3e38]}).to_string(), 400, "too large"),
        (json!({"ids": [], "offsets": vec![0; 7]}).to_string(), 413, "the limit is 10 values"),
        (json!({"ids": vec![7; 200]}).to_string(), 413, "limit"),
        (json!({"ids": [7], "offset": [0, 1]}).to_string(), 422, "unknown field `offset`"),
        ("{".into(), 400, "JSON"),
    ] {
        let (got, answer) = server.post(&body);
        assert!(got == status && answer["error"].as_str().unwrap().contains(says), "{body}: {got} {answer}");
        assert_eq!(first_value(), 1.0);
    }
    assert_eq!(server.model("rebound.example").0, 403);
    save_model(&path, 5.0);
    let start = Instant::now();
    while first_value() != 5.0 {
        assert!(start.elapsed() < PATIENCE);
    }
}

#[test]
fn a_mistyped_path_is_an_error_and_makes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let complaint = programs::outcome(&mut serve(folder.path(), "stroe --backend cpu")).unwrap_err();
    assert!(complaint.contains("cannot open") && complaint.contains("stroe"), "{complaint}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
