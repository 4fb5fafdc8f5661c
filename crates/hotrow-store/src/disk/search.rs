//! Finding many rows in a tree's files.
//!
//! The tree's own lookup starts afresh for every key, and keeps every block of rows in the cache of indexes. This one
//! holds on to the blocks that it is in, so neighbouring keys share them, and leaves caching rows to the system.

use std::{fs::File, ops::RangeInclusive, sync::Arc};

use lsm_tree::{
    CompressionType, DescriptorTable, Error, GlobalTableId, Result, SeqNo, Slice, Table, TreeId,
    table::{
        Block, BlockHandle, DataBlock, IndexBlock,
        block::{BlockType, decoder::ParsedItem},
        filter::standard_bloom::{Builder, StandardBloomFilterReader},
    },
};

use super::index_cache::IndexCache;

/// What the searches of one tree share.
pub struct Caches {
    pub descriptors: Arc<DescriptorTable>,
    pub indexes: IndexCache,
}

/// A file, with its keys as numbers.
struct Sealed {
    table: Table,
    id: GlobalTableId,
    keys: RangeInclusive<u64>,
}

/// A tree's files at one moment. They stay on disk for as long as this lasts.
#[derive(Default)]
pub struct Snapshot {
    /// The newest first. The files of a run are in the order of their keys, and share none.
    runs: Vec<Vec<Sealed>>,
}

pub fn number_of(key: &[u8]) -> Result<u64> {
    key.try_into().map(u64::from_be_bytes).map_err(|_| Error::InvalidHeader("key"))
}

impl Snapshot {
    pub fn new<'a>(tree: TreeId, runs: impl Iterator<Item = &'a [Table]>) -> Result<Self> {
        let sealed = |table: &Table| {
            let keys = number_of(table.metadata.key_range.min())?..=number_of(table.metadata.key_range.max())?;
            Ok(Sealed { table: table.clone(), id: (tree, table.id()).into(), keys })
        };
        Ok(Self { runs: runs.map(|run| run.iter().map(sealed).collect()).collect::<Result<_>>()? })
    }

    pub fn search<'a>(&'a self, caches: &'a Caches) -> Search<'a> {
        Search { caches, runs: self.runs.iter().map(|run| (&run[..], None)).collect() }
    }
}

/// Takes keys in any order, and is fastest if they rise.
pub struct Search<'a> {
    caches: &'a Caches,
    runs: Vec<(&'a [Sealed], Option<Cursor<'a>>)>,
}

impl Search<'_> {
    /// The key's newest row.
    pub fn find(&mut self, key: u64) -> Result<Option<Slice>> {
        let hash = Builder::get_hash(&key.to_be_bytes());
        for (run, place) in &mut self.runs {
            let cursor = match place {
                Some(cursor) if cursor.reader.file.keys.contains(&key) => cursor,
                _ => match run.get(run.partition_point(|file| *file.keys.end() < key)) {
                    Some(file) if file.keys.contains(&key) => place.insert(Cursor::new(file, self.caches)),
                    _ => continue,
                },
            };
            if let Some(row) = cursor.find(key, hash)? {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }
}

/// The block that was last used at one layer of a file, and some keys that it is the block for.
#[derive(Default)]
struct Held(Option<(RangeInclusive<u64>, Block)>);

impl Held {
    /// The block for `key`. If that is another, `fetch` gives its last key and it.
    fn block_for(&mut self, key: u64, fetch: impl FnOnce() -> Result<(u64, Block)>) -> Result<&Block> {
        self.0.take_if(|(keys, _)| !keys.contains(&key));
        match &mut self.0 {
            Some((_, block)) => Ok(block),
            empty => fetch().map(|(last, block)| &empty.insert((key..=last, block)).1),
        }
    }
}

struct Cursor<'a> {
    reader: Reader<'a>,
    filter: Held,
    index: Held,
    rows: Held,
}

impl<'a> Cursor<'a> {
    fn new(file: &'a Sealed, caches: &'a Caches) -> Self {
        let [filter, index, rows] = Default::default();
        Self { reader: Reader { file, caches }, filter, index, rows }
    }

    /// The key must be within the file's.
    fn find(&mut self, key: u64, hash: u64) -> Result<Option<Slice>> {
        let (reader, regions) = (&self.reader, &self.reader.file.table.regions);
        let filter = self.filter.block_for(key, || {
            let filters = regions.filter_tli.ok_or(Error::InvalidHeader("filter"))?;
            reader.follow(&reader.load(filters, BlockType::Index)?, key, BlockType::Filter)
        })?;
        if !StandardBloomFilterReader::new(&filter.data)?.contains_hash(hash) {
            return Ok(None);
        }
        let index = || reader.follow(&reader.load(regions.tli, BlockType::Index)?, key, BlockType::Index);
        let rows =
            self.rows.block_for(key, || reader.follow(self.index.block_for(key, index)?, key, BlockType::Data))?;
        Ok(DataBlock::new(rows.clone()).point_read(&key.to_be_bytes(), SeqNo::MAX).map(|entry| entry.value))
    }
}

struct Reader<'a> {
    file: &'a Sealed,
    caches: &'a Caches,
}

impl Reader<'_> {
    /// The last key of the block that `index` gives for `key`, and that block.
    fn follow(&self, index: &Block, key: u64, kind: BlockType) -> Result<(u64, Block)> {
        let index = IndexBlock::new(index.clone());
        let mut entries = index.iter();
        entries.seek(&key.to_be_bytes(), SeqNo::MAX);
        let entry = entries.next().ok_or(Error::InvalidHeader("index"))?.materialize(index.as_slice());
        Ok((number_of(entry.end_key())?, self.load(entry.into_inner(), kind)?))
    }

    fn load(&self, handle: BlockHandle, kind: BlockType) -> Result<Block> {
        let name = (self.file.table.id(), *handle.offset());
        let cache = (kind != BlockType::Data).then_some(&self.caches.indexes);
        if let Some(block) = cache.and_then(|cache| cache.get(name)) {
            return Ok(block);
        }
        let block = Block::from_file(&*self.opened()?, handle, CompressionType::None)?;
        if block.header.block_type != kind {
            return Err(Error::InvalidHeader("block"));
        }
        cache.inspect(|cache| cache.insert(name, &block));
        Ok(block)
    }

    fn opened(&self) -> Result<Arc<File>> {
        if let Some(opened) = self.caches.descriptors.access_for_table(&self.file.id) {
            return Ok(opened);
        }
        let opened = Arc::new(File::open(&*self.file.table.path)?);
        self.caches.descriptors.insert_for_table(self.file.id, opened.clone());
        Ok(opened)
    }
}
