//! Answers lookups over HTTP on loopback, from a checkpoint or from the store of a live trainer.

mod routes;

use std::{
    io::Write,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Parser;
use hotrow::{BackendKind, Device, Reader, ReaderBuilder};
use hotrow_examples::{precision::Stored, program};
use routes::{Limits, Server};

/// Answers lookups over HTTP on 127.0.0.1, from a checkpoint or a store, and follows it as it is replaced or flushed.
/// `POST /lookup` takes JSON such as {"ids": [7, 8, 7], "offsets": [0, 2, 3]}, and `GET /model` lists the features.
#[derive(Parser)]
#[command(name = "serve")]
struct Arguments {
    /// A checkpoint, or the folder of a store. A trainer may have it open
    path: PathBuf,
    /// The port, or 0 for any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Convert every table to this precision [default: each keeps its own]
    #[arg(long, value_enum)]
    precision: Option<Stored>,
    /// cpu, wgpu, cuda or hip [default: the best that opens]
    #[arg(long)]
    backend: Option<BackendKind>,
    /// A folder in which the trainer saves change files, as NAME.safetensors
    #[arg(long, value_name = "FOLDER")]
    changes: Option<PathBuf>,
    /// The time between looks for a newer flush, checkpoint or change file, such as 500ms or 2min
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = humantime::parse_duration)]
    refresh_every: Duration,
    #[command(flatten)]
    limits: Limits,
}

fn main() -> std::process::ExitCode {
    program::exit_code(run(Arguments::parse()))
}

fn run(Arguments { path, port, precision, backend, changes, refresh_every, limits }: Arguments) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let listener = runtime.block_on(tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    if let Some(folder) = &changes {
        folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
    }
    let device = backend.map_or_else(Device::best, Device::open)?;
    let builder = precision.map(Into::into).into_iter().fold(Reader::builder(&device), ReaderBuilder::precision);
    let reader = Arc::new(builder.open(path)?);

    let (features, pooling) = (reader.features().len(), reader.pooling());
    let mut out = program::Printer { outlasts_reader: true };
    writeln!(out, "step {}: {features} features, pooling {pooling:?}, on {}", reader.steps(), device.name())?;
    writeln!(out, "listening on http://{}", listener.local_addr()?)?;
    let followed = reader.clone();
    std::thread::spawn(move || follow(&followed, changes.as_deref(), refresh_every));
    Ok(runtime.block_on(axum::serve(listener, Server::new(reader, limits).routes()).into_future())?)
}

/// Moves to each newer version. One that cannot be opened leaves the old one serving, and is reported once.
fn follow(reader: &Reader, changes: Option<&Path>, every: Duration) {
    let mut reported = None;
    loop {
        std::thread::sleep(every);
        let moved = changes.map_or_else(|| reader.refresh().map(drop), |folder| reader.catch_up(folder).map(drop));
        let failure = moved.err().map(|error| error.to_string());
        if let Some(failure) = failure.as_ref().filter(|_| failure != reported) {
            program::tell(format_args!("still serving step {}: {failure}", reader.steps()));
        }
        reported = failure;
    }
}
