//! Trains a table that is far larger than its cache towards a target, a batch ahead, and resumes from a checkpoint.

use hotrow::{Batch, Device, Placement, Prefetcher, RowwiseAdagrad, Table, Tables, Tensor};

const ROWS: u64 = 100_000;
const SAMPLES: usize = 256;
const TARGET: f32 = 0.5;

fn build(device: &Device) -> hotrow::Result<Tables> {
    Tables::builder(device)
        .table(Table::new("item", ROWS, 16).placement(Placement::Host))
        .cache_bytes(64 << 10)
        .optimizer(RowwiseAdagrad::new(0.3))
        .build()
}

/// One id a sample. They come round again after 16 steps.
fn batch(device: &Device, step: usize) -> hotrow::Result<Batch> {
    let id = |sample| ((step % 16 * SAMPLES + sample) as u64 * 7919 % ROWS) as i64;
    Ok(Batch::one_hot(SAMPLES, &Tensor::vector(device, &(0..SAMPLES).map(id).collect::<Vec<_>>())?))
}

fn errors(pooled: &Tensor<f32>) -> hotrow::Result<Vec<f32>> {
    Ok(pooled.read()?.into_iter().map(|value| value - TARGET).collect())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::best()?;
    let mut tables = build(&device)?;
    let mut steps = Prefetcher::new(0..160, |&step| batch(&device, step));
    while let Some((_, current)) = steps.next(&mut tables)? {
        let pooled = tables.forward(&current)?;
        let gradient = Tensor::upload(&device, &errors(&pooled)?, pooled.shape())?;
        tables.backward(current, &gradient)?;
    }

    let path = std::env::temp_dir().join(format!("cached-table-{}.safetensors", std::process::id()));
    tables.save(&path)?;
    let mut resumed = build(&device)?;
    resumed.load(&path)?;
    std::fs::remove_file(path)?;

    let worst = errors(&resumed.lookup(&batch(&device, 3)?)?)?.into_iter().map(f32::abs).fold(0.0, f32::max);
    let evictions = tables.cache_stats()?.evictions;
    println!("{}: within {worst:.4} of the target, after {evictions} evictions", device.backend());
    assert!(worst < 0.01 && evictions > 0);
    Ok(())
}
