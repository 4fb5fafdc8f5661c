//! Reads and rewrites one SSTable, an immutable file of rows sorted by engine key. It holds blocks of rows, then the
//! blocks of its index and its Bloom filter, and last its metadata.

use std::{
    fs::{self, File},
    io::{BufReader, Seek, SeekFrom},
    ops::RangeInclusive,
    path::Path,
    sync::OnceLock,
};

use lsm_tree::{
    CompressionType, Error, InternalValue, Result, Table, TreeId,
    table::{
        Block, BlockHandle, BlockOffset, DataBlock, IndexBlock, Writer,
        block::{BlockType, Header, decoder::ParsedItem},
    },
};

use super::descriptors::{self, FileId};

/// The last engine key of a block, and where the block is.
pub type Listed = (u64, BlockHandle);

/// `lsm-tree` numbers its trees from 0.
pub const NO_TREE: TreeId = TreeId::MAX;

pub struct SsTable {
    pub table: Table,
    pub keys: RangeInclusive<u64>,
    id: FileId,
    /// The open file, if another process may remove its name.
    held: Option<File>,
    /// Its blocks of rows, if damage to its index has forced [`Self::walked`] to find them.
    walked: OnceLock<Vec<Listed>>,
}

pub fn decode_key(key: &[u8]) -> Result<u64> {
    key.try_into().map(u64::from_be_bytes).map_err(|_| Error::InvalidHeader("key"))
}

/// Whether the bytes that were read are wrong. An I/O error is not damage, since the read may succeed later.
pub fn is_damage(error: &Error) -> bool {
    !matches!(error, Error::Io(_))
}

/// Turns damage into `None`.
pub fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    read.map(Some).or_else(|error| if is_damage(&error) { Ok(None) } else { Err(error) })
}

impl SsTable {
    pub fn new(tree: TreeId, table: &Table) -> Result<Self> {
        let keys = decode_key(table.metadata.key_range.min())?..=decode_key(table.metadata.key_range.max())?;
        Ok(Self { table: table.clone(), keys, id: (tree, table.id()), held: None, walked: OnceLock::new() })
    }

    /// An SSTable that is read through `file` alone, and so outlasts its name.
    pub fn holding(table: &Table, file: File) -> Result<Self> {
        let mut sstable = Self::new(NO_TREE, table)?;
        sstable.held = Some(file);
        Ok(sstable)
    }

    pub fn read(&self, handle: BlockHandle, kind: BlockType) -> Result<Block> {
        let read = |file: &File| Block::from_file(file, handle, CompressionType::None);
        let block = self.held.as_ref().map_or_else(|| read(&*descriptors::open(self.id, &self.table.path)?), read)?;
        if block.header.block_type == kind { Ok(block) } else { Err(Error::InvalidHeader("block")) }
    }

    /// Its blocks of rows, in order, found by reading the file and not its index. A damaged block hides where the next
    /// starts, so it is listed as spanning all the remaining keys.
    pub fn walked(&self) -> Result<&[Listed]> {
        if let Some(blocks) = self.walked.get() {
            return Ok(blocks);
        }
        let (mut walk, mut blocks) = (Walk::start(&self.table.path)?, Vec::new());
        while (blocks.len() as u64) < self.table.metadata.data_block_count {
            let start = BlockOffset(walk.offset);
            let Some(block) = unless_damaged(walk.next())? else {
                blocks.push((*self.keys.end(), BlockHandle::new(start, Header::serialized_len() as u32)));
                break;
            };
            let last = rows_of(block).pop().ok_or(Error::InvalidHeader("block"))?;
            blocks.push((decode_key(&last.key.user_key)?, BlockHandle::new(start, (walk.offset - *start) as u32)));
        }
        Ok(self.walked.get_or_init(|| blocks))
    }

    /// Its blocks of rows, in order, each with the engine keys that it spans.
    pub fn blocks(&self) -> Result<Vec<(RangeInclusive<u64>, BlockHandle)>> {
        let entries = |handle| {
            let index = IndexBlock::new(self.read(handle, BlockType::Index)?);
            let entries = index.iter().map(|entry| entry.materialize(index.as_slice()));
            entries.map(|entry| Ok((decode_key(entry.end_key())?, entry.into_inner()))).collect::<Result<Vec<Listed>>>()
        };
        let indexed = entries(self.table.regions.tli)
            .and_then(|parts| parts.into_iter().map(|(_, part)| entries(part)).collect::<Result<Vec<_>>>());
        let listed = match unless_damaged(indexed)? {
            Some(parts) => parts.concat(),
            None => self.walked()?.to_vec(),
        };
        let firsts = [*self.keys.start()].into_iter().chain(listed.iter().map(|(last, _)| last.saturating_add(1)));
        Ok(firsts.zip(&listed).map(|(first, &(last, handle))| (first..=last, handle)).collect())
    }

    /// The rows of a block, or `None` if it is damaged.
    pub fn rows(&self, handle: BlockHandle) -> Result<Option<Vec<InternalValue>>> {
        unless_damaged(self.read(handle, BlockType::Data).map(rows_of))
    }
}

impl Drop for SsTable {
    fn drop(&mut self) {
        descriptors::close(self.id);
    }
}

pub fn rows_of(block: Block) -> Vec<InternalValue> {
    let block = DataBlock::new(block);
    block.iter().map(|row| row.materialize(block.as_slice())).collect()
}

/// Reads a file's blocks one after another, by the lengths in their headers.
struct Walk {
    file: BufReader<File>,
    offset: u64,
}

impl Walk {
    fn start(path: &Path) -> Result<Self> {
        Ok(Self { file: BufReader::with_capacity(1 << 16, File::open(path)?), offset: 0 })
    }

    fn next(&mut self) -> Result<Block> {
        let block = Block::from_reader(&mut self.file, CompressionType::None)?;
        self.offset += (Header::serialized_len() + block.size()) as u64;
        Ok(block)
    }
}

/// Whether every block of a file passes its checksum.
pub fn is_undamaged(path: &Path) -> Result<bool> {
    let mut walk = Walk::start(path)?;
    while unless_damaged(walk.next())?.is_some() {}
    // In an undamaged file the walk stops only at the version byte, which comes just before the metadata block.
    walk.file.seek(SeekFrom::Start(walk.offset + 1))?;
    Ok(unless_damaged(walk.next())?.is_some_and(|block| block.header.block_type == BlockType::Meta))
}

/// Replaces the file at `path` with one that has the rows that `next_block` gives. Other hard links, such as a flush's,
/// keep the old file.
pub fn rewrite(path: &Path, mut next_block: impl FnMut() -> Result<Option<Vec<InternalValue>>>) -> Result<()> {
    let id = path.file_name().and_then(|name| name.to_str()?.parse().ok()).ok_or(Error::InvalidHeader("name"))?;
    let draft = path.with_extension("mended");
    let mut writer = Writer::new(draft.clone(), id, 0)?.use_partitioned_index().use_partitioned_filter();
    while let Some(rows) = next_block()? {
        rows.into_iter().try_for_each(|row| writer.write(row))?;
    }
    writer.finish()?.ok_or(Error::Unrecoverable)?;
    // The old file is still open, and Windows may refuse to replace it or to free its name until it is closed. So it is
    // first moved out of the engine's folder of SSTables.
    let old = path.with_file_name(format!("../replaced-{id}"));
    fs::rename(path, &old).and_then(|()| fs::rename(draft, path))?;
    Ok(fs::remove_file(old)?)
}

/// Makes a new index, filter and metadata for a file whose blocks of rows are undamaged.
pub fn rewrite_from_rows(path: &Path) -> Result<()> {
    let mut walk = Walk::start(path)?;
    rewrite(path, || walk.next().map(|block| (block.header.block_type == BlockType::Data).then(|| rows_of(block))))
}
