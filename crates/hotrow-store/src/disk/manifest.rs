//! The file that says what one flush holds.

use hotrow_backend::Result;
use serde::{Deserialize, Serialize};

use super::tree;
use crate::{
    Contents,
    files::{check_version, damaged},
};

const KIND: &str = "hotrow.store";
const NEWEST_VERSION: u32 = 4;

/// One of the engine's files.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    /// Relative to the flush's folder, with forward slashes.
    pub path: String,
    pub bytes: u64,
    /// An SSTable's blocks are checked as they are read, so `crc32` covers only its tail, which locates them.
    #[serde(rename = "is_sealed")]
    pub is_sstable: bool,
    pub crc32: u32,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub contents: Contents,
    pub files: Vec<Listed>,
}

impl Manifest {
    /// A line with the kind, the version and the checksum of the rest, which is JSON.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let body = serde_json::to_string_pretty(self).map_err(std::io::Error::from)? + "\n";
        Ok(format!("{KIND} {} {:08x}\n{body}", self.contents.version(), crc32fast::hash(body.as_bytes())).into_bytes())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (first, body) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let first = String::from_utf8_lossy(first);
        let [KIND, version, ref rest @ ..] = first.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(damaged(format_args!("its manifest does not start with `{KIND}`")));
        };
        check_version(version, NEWEST_VERSION)?;
        if rest != [format!("{:08x}", crc32fast::hash(body))] {
            return Err(damaged("the checksum of its manifest is wrong"));
        }
        let manifest: Self = serde_json::from_slice(body).map_err(damaged)?;
        tree::check_paths(manifest.files.iter().map(|file| &file.path[..])).map(|()| manifest)
    }
}
