//! Where a checkpoint or a change file stands in a sequence of them.

use std::{fmt, str::FromStr};

use hotrow_backend::{Error, Result, error};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Contents, files::damaged};

/// One version of a model's weights. A *run* starts at a checkpoint, and each change file is its next version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position {
    /// The [`Self::id`] of the run's checkpoint.
    pub run: u64,
    /// 0 for that checkpoint, and one more for each change file.
    pub number: u64,
    /// A hash of the file, and through it of all the earlier ones. So two trainers that resume one checkpoint differ in it.
    pub id: u64,
}

impl Position {
    /// The position of a file that holds `contents` and tensors with these `checksums`, and `follows` another or starts a
    /// run.
    pub(crate) fn of_file(contents: &Contents, checksums: impl Iterator<Item = u32>, follows: Option<Self>) -> Self {
        let Contents { seed, steps, tables, lookups, .. } = contents;
        let description = serde_json::json!([follows, seed, steps, tables, lookups]).to_string();
        let bytes = description.bytes().chain(checksums.flat_map(u32::to_le_bytes));
        let id = xxh3_64(&Vec::from_iter(bytes));
        follows.map_or(Self { run: id, number: 0, id }, |last| Self { number: last.number.wrapping_add(1), id, ..last })
    }

    /// The position of a model whose shards are at `parts`, in any order.
    pub(crate) fn joined(parts: &[Self]) -> Self {
        let hash = |field: fn(&Self) -> u64| {
            let mut values = Vec::from_iter(parts.iter().map(field));
            values.sort_unstable();
            xxh3_64(bytemuck::cast_slice(&values))
        };
        let number = parts.iter().map(|part| part.number).fold(0, u64::max);
        Self { run: hash(|part| part.run), number, id: hash(|part| part.id) }
    }

    /// The error for a change file that is on another branch of a run.
    pub(crate) fn fork() -> Error {
        let advice = "load the trainer's newest checkpoint, and remove the change files that it no longer follows";
        error!(InvalidInput, "it is from another run that started at the same checkpoint, as after a crash; {advice}")
    }

    /// Checks that a change file which `follows` some position is the next for tables that are at `ours`.
    pub fn check_is_next(ours: Option<Self>, follows: Self) -> Result<()> {
        let number = follows.number.wrapping_add(1);
        let why = match ours {
            Some(ours) if ours == follows => return Ok(()),
            None => "these tables are at no checkpoint; load the one that it follows first".into(),
            Some(ours) if ours.run != follows.run => format!(
                "it belongs to run {:016x}, and these tables to run {:016x}; load the checkpoint that it follows first",
                follows.run, ours.run
            ),
            Some(ours) if number <= ours.number => {
                format!("it is change file {number} of its run, and these tables already have number {}", ours.number)
            }
            Some(ours) if follows.number > ours.number => {
                format!("it is change file {number} of its run, and these tables need number {} first", ours.number + 1)
            }
            Some(_) => return Err(Self::fork()),
        };
        Err(error!(InvalidInput, "{why}"))
    }
}

/// Always of one length, so that a file's header can be rewritten in place.
impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}-{:016x}-{:016x}", self.run, self.number, self.id)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match Vec::from_iter(text.split('-').map(|part| u64::from_str_radix(part, 16)))[..] {
            [Ok(run), Ok(number), Ok(id)] => Ok(Self { run, number, id }),
            _ => Err(damaged("its place in its sequence cannot be read")),
        }
    }
}

impl From<Position> for String {
    fn from(position: Position) -> Self {
        position.to_string()
    }
}

impl TryFrom<String> for Position {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
