//! The file of test predictions.

use std::path::Path;

use anyhow::Result;

use crate::program::write_file;

/// Writes each row's number in the log, label, logit and calibrated probability.
pub fn write(path: &Path, rows: &[u32], labels: &[bool], logits: &[f32], calibrated: &[f32]) -> Result<()> {
    write_file(path, |file| {
        writeln!(file, "row,label,logit,calibrated")?;
        for (index, row) in rows.iter().enumerate() {
            writeln!(
                file,
                "{row},{},{},{}",
                u8::from(labels[index]),
                nine_digits(logits[index]),
                nine_digits(calibrated[index])
            )?;
        }
        Ok(())
    })
}

/// C's `%.9g`, which is enough to tell any two `f32`s apart.
fn nine_digits(value: f32) -> String {
    let trimmed = |digits: &str| {
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }.to_owned()
    };
    let scientific = format!("{value:.8e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((_, exponent @ -4..9)) => trimmed(&format!("{value:.*}", (8 - exponent) as usize)),
        Some((digits, exponent)) => format!("{}e{exponent:+03}", trimmed(digits)),
        None => scientific,
    }
}

#[test]
fn numbers_are_written_as_c_writes_them() {
    let written = [0.0, 0.1, -2.5, 100.0, 1.5e-5, 123_456_792.0, 1e9].map(nine_digits);
    assert_eq!(written, ["0", "0.100000001", "-2.5", "100", "1.49999996e-05", "123456792", "1e+09"]);
}
