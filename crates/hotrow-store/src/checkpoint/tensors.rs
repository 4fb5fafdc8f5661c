//! A safetensors file whose tensors are each read or written in order, a piece at a time.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
    time::SystemTime,
};

use crc32fast::Hasher;
use hotrow_backend::{Result, error};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use serde_json::{Map, json};

use super::Named;
use crate::files::damaged;

/// The limit that safetensors itself sets.
const MOST_HEADER_BYTES: usize = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();

/// A position in one tensor, with the checksum of the file's bytes that it has passed.
pub struct Cursor {
    left: Range<u64>,
    checksum: Hasher,
}

impl Cursor {
    fn new(data_start: usize, (start, end): (usize, usize)) -> Self {
        Self { left: (data_start + start) as u64..(data_start + end) as u64, checksum: Hasher::new() }
    }

    pub fn bytes_left(&self) -> u64 {
        self.left.end - self.left.start
    }

    pub fn checksum(&self) -> u32 {
        self.checksum.clone().finalize()
    }

    pub fn read(&mut self, file: &TensorFile<'_>, into: &mut [u8]) -> io::Result<()> {
        let start = self.advance(into.len())?;
        match &file.data {
            Data::File(file, _) => {
                let mut file = file;
                file.seek(SeekFrom::Start(start))?;
                file.read_exact(into)?;
                self.checksum.update(into);
            }
            Data::InMemory(tensors) => {
                let (first, bytes) = tensors.range(..=start).next_back().ok_or(io::ErrorKind::UnexpectedEof)?;
                (&bytes[(start - first) as usize..]).read_exact(into)?;
            }
        }
        Ok(())
    }

    pub fn write(&mut self, mut file: &File, data: &[u8]) -> io::Result<()> {
        file.seek(SeekFrom::Start(self.advance(data.len())?))?;
        self.checksum.update(data);
        file.write_all(data)
    }

    /// Moves past `bytes` bytes, and returns the offset in the file at which they start.
    fn advance(&mut self, bytes: usize) -> io::Result<u64> {
        if bytes as u64 > self.bytes_left() {
            return Err(io::Error::other("a tensor has more rows than were counted"));
        }
        self.left.start += bytes as u64;
        Ok(self.left.start - bytes as u64)
    }
}

pub fn bytes_of(dtype: Dtype, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * (dtype.bitsize() / 8)
}

/// Writes the header of a file. Returns its checksum, and a cursor for each tensor.
pub fn lay_out(
    mut file: &File,
    metadata: serde_json::Value,
    mut tensors: Vec<(String, Dtype, Vec<usize>)>,
) -> Result<(u32, BTreeMap<String, Cursor>)> {
    // The widest element type first, so that every tensor is aligned.
    tensors.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
    let (mut header, mut offsets, mut end) = (Map::from_iter([("__metadata__".into(), metadata)]), Vec::new(), 0);
    for (name, dtype, shape) in tensors {
        let data_offsets = (end, end + bytes_of(dtype, &shape));
        end = data_offsets.1;
        header.insert(name.clone(), json!(TensorInfo { dtype, shape, data_offsets }));
        offsets.push((name, data_offsets));
    }
    let mut header = serde_json::Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    if header.len() > MOST_HEADER_BYTES {
        return Err(error!(Limit, "the names of the tables need a header of over {MOST_HEADER_BYTES} bytes"));
    }
    file.rewind()?;
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
    let cursor = |(name, offsets)| (name, Cursor::new(LENGTH_BYTES + header.len(), offsets));
    Ok((crc32fast::hash(&header), offsets.into_iter().map(cursor).collect()))
}

enum Data<'a> {
    /// An open file, with the modification time that it had when it was opened.
    File(File, SystemTime),
    /// The caller's tensors, by the offset at which each would start in a file.
    InMemory(BTreeMap<u64, &'a [u8]>),
}

/// A safetensors file to read, or tensors in memory that stand in for one.
pub struct TensorFile<'a> {
    data: Data<'a>,
    pub metadata: Metadata,
    pub header_checksum: u32,
    /// Put in front of each name that [`Self::info`] and [`Self::cursor`] are given.
    pub prefix: String,
    data_start: usize,
}

impl<'a> TensorFile<'a> {
    pub fn in_memory(tensors: &[Named<&'a [u8]>]) -> Result<Self> {
        let (mut infos, mut starts, mut end) = (Vec::new(), BTreeMap::new(), 0);
        for Named { name, dtype, shape, data } in tensors {
            starts.insert(end as u64, *data);
            let data_offsets = (end, end + data.len());
            infos.push((name.clone(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets }));
            end = data_offsets.1;
        }
        let metadata = Metadata::new(None, infos).map_err(damaged)?;
        Ok(Self { data: Data::InMemory(starts), metadata, header_checksum: 0, prefix: String::new(), data_start: 0 })
    }

    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its other end.
        if !path.metadata()?.is_file() {
            return Err(error!(Io, "it is not a regular file"));
        }
        let unreadable = |why: String| error!(InvalidInput, "it is damaged, or is no safetensors file: {why}");
        let (mut file, mut length) = (File::open(path)?, [0; LENGTH_BYTES]);
        let (bytes, changed) = (file.metadata()?.len() as usize, file.metadata()?.modified()?);
        let rest = bytes.checked_sub(LENGTH_BYTES).ok_or_else(|| unreadable(format!("it has {bytes} bytes")))?;
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length) as usize;
        if length > rest.min(MOST_HEADER_BYTES) {
            return Err(unreadable(format!("it has {bytes} bytes, and claims a header of {length}")));
        }
        let mut header = vec![0; length];
        file.read_exact(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| unreadable(error.to_string()))?;
        let (found, needed) = (rest - length, metadata.data_len());
        if found != needed {
            return Err(damaged(format_args!("its tensors take {needed} bytes, and {found} are there")));
        }
        let header_checksum = crc32fast::hash(&header);
        Ok(Self {
            data: Data::File(file, changed),
            metadata,
            header_checksum,
            prefix: String::new(),
            data_start: LENGTH_BYTES + length,
        })
    }

    /// Fails if the file has been written since it was opened. Otherwise a file with no checksums could load as a
    /// mixture of its old and new contents.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.data {
            Data::File(file, changed) if file.metadata()?.modified()? != *changed => {
                Err(error!(Io, "it was overwritten while it was being read"))
            }
            Data::File(..) | Data::InMemory(_) => Ok(()),
        }
    }

    pub fn bytes(&self) -> u64 {
        (self.data_start + self.metadata.data_len()) as u64
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(key).map(String::as_str)
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.metadata.info(&[&self.prefix, name].concat())
    }

    /// A cursor at the start of the tensor called `name`, which must have this type and shape.
    pub fn cursor(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Cursor> {
        let found = match self.info(name) {
            Some(tensor) if tensor.dtype == dtype && tensor.shape == shape => {
                return Ok(Cursor::new(self.data_start, tensor.data_offsets));
            }
            Some(tensor) => format!("is {} of shape {:?}", tensor.dtype, tensor.shape),
            None => "is missing".into(),
        };
        Err(error!(InvalidInput, "`{}{name}` {found}, and the tables need {dtype} of shape {shape:?}", self.prefix))
    }
}
