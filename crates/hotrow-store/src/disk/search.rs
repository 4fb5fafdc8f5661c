//! Finding many rows in a tree's files.
//!
//! The tree's own lookup starts afresh for every key, and keeps every block of rows in the cache of indexes. This one
//! holds on to the blocks that it is in, so neighbouring keys share them, and leaves caching rows to the system.

use std::{collections::HashMap, ops::RangeInclusive, sync::Arc};

use lsm_tree::{
    Error, Result, SeqNo, Slice, Table, TreeId,
    table::{
        Block, BlockHandle, DataBlock, IndexBlock,
        block::{BlockType, decoder::ParsedItem},
        filter::standard_bloom::{Builder, StandardBloomFilterReader},
    },
};

use super::{
    index_cache::IndexCache,
    sealed::{Listed, Sealed, number_of, unless_damaged},
    space::Space,
};

/// A tree's files at one moment. They stay on disk for as long as this lasts.
#[derive(Default)]
pub struct Snapshot {
    /// The newest first. The files of a run are in the order of their keys, and share none.
    runs: Vec<Vec<Arc<Sealed>>>,
    pub space: Space,
}

impl Snapshot {
    /// The one after this. The files that are in both stay open.
    pub fn next<'a>(&self, tree: TreeId, runs: impl Iterator<Item = &'a [Table]>) -> Result<Self> {
        let known: HashMap<_, _> = self.runs.iter().flatten().map(|file| (file.table.id(), file)).collect();
        let sealed = |table: &Table| match known.get(&table.id()) {
            Some(&file) => Ok(file.clone()),
            None => Sealed::new(tree, table).map(Arc::new),
        };
        let runs: Vec<Vec<_>> = runs.map(|run| run.iter().map(sealed).collect()).collect::<Result<_>>()?;
        let space = Space::of(runs.iter().flatten().map(|file| (file.keys.clone(), file.table.metadata.file_size)));
        Ok(Self { runs, space })
    }

    pub fn files(&self) -> impl Iterator<Item = &Sealed> {
        self.runs.iter().flatten().map(|file| &**file)
    }

    /// A merge or a scan of all the files has one open from each run.
    pub fn run_count(&self) -> usize {
        self.runs.len()
    }

    pub fn search<'a>(&'a self, indexes: &'a IndexCache) -> Search<'a> {
        Search { indexes, runs: self.runs.iter().map(|run| (&run[..], None)).collect() }
    }
}

/// What the files have for a key.
pub enum Lookup {
    Row(Slice),
    Absent,
    /// Its newest row may be in a block that fails its checksum.
    Damaged,
}

/// Takes keys in any order, and is fastest if they rise.
pub struct Search<'a> {
    indexes: &'a IndexCache,
    runs: Vec<(&'a [Arc<Sealed>], Option<Cursor<'a>>)>,
}

impl Search<'_> {
    pub fn find(&mut self, key: u64) -> Result<Lookup> {
        let hash = Builder::get_hash(&key.to_be_bytes());
        for (run, place) in &mut self.runs {
            let cursor = match place {
                Some(cursor) if cursor.reader.file.keys.contains(&key) => cursor,
                _ => match run.get(run.partition_point(|file| *file.keys.end() < key)) {
                    Some(file) if file.keys.contains(&key) => place.insert(Cursor::new(file, self.indexes)),
                    _ => continue,
                },
            };
            match unless_damaged(cursor.find(key, hash))? {
                None => return Ok(Lookup::Damaged),
                // A tombstone, which hides the older rows.
                Some(Some(row)) if row.is_empty() => break,
                Some(Some(row)) => return Ok(Lookup::Row(row)),
                Some(None) => {}
            }
        }
        Ok(Lookup::Absent)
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
    fn new(file: &'a Sealed, indexes: &'a IndexCache) -> Self {
        let [filter, index, rows] = Default::default();
        Self { reader: Reader { file, indexes }, filter, index, rows }
    }

    /// The key must be within the file's. Damage to the filter or the index costs only time.
    fn find(&mut self, key: u64, hash: u64) -> Result<Option<Slice>> {
        let (reader, regions) = (&self.reader, &self.reader.file.table.regions);
        let filter = self.filter.block_for(key, || {
            let filters = regions.filter_tli.ok_or(Error::InvalidHeader("filter"))?;
            reader.follow(filters, key, BlockType::Filter)
        });
        if let Some(filter) = unless_damaged(filter)?
            && !StandardBloomFilterReader::new(&filter.data)?.contains_hash(hash)
        {
            return Ok(None);
        }
        let rows = self.rows.block_for(key, || {
            let index = self.index.block_for(key, || reader.follow(regions.tli, key, BlockType::Index));
            let (last, handle) = match unless_damaged(index)? {
                Some(index) => entry_for(index, key)?,
                None => {
                    let blocks = reader.file.walked()?;
                    *blocks.get(blocks.partition_point(|&(last, _)| last < key)).ok_or(Error::InvalidHeader("index"))?
                }
            };
            Ok((last, reader.file.read(handle, BlockType::Data)?))
        })?;
        Ok(DataBlock::new(rows.clone()).point_read(&key.to_be_bytes(), SeqNo::MAX).map(|entry| entry.value))
    }
}

fn entry_for(index: &Block, key: u64) -> Result<Listed> {
    let index = IndexBlock::new(index.clone());
    let mut entries = index.iter();
    entries.seek(&key.to_be_bytes(), SeqNo::MAX);
    let entry = entries.next().ok_or(Error::InvalidHeader("index"))?.materialize(index.as_slice());
    Ok((number_of(entry.end_key())?, entry.into_inner()))
}

/// Reads the blocks of a file's index and filter, through their cache.
struct Reader<'a> {
    file: &'a Sealed,
    indexes: &'a IndexCache,
}

impl Reader<'_> {
    /// The last key of the block that a top-level index gives for `key`, and that block.
    fn follow(&self, top: BlockHandle, key: u64, kind: BlockType) -> Result<(u64, Block)> {
        let (last, handle) = entry_for(&self.load(top, BlockType::Index)?, key)?;
        Ok((last, self.load(handle, kind)?))
    }

    fn load(&self, handle: BlockHandle, kind: BlockType) -> Result<Block> {
        let name = (self.file.table.id(), *handle.offset());
        let read = || self.file.read(handle, kind).inspect(|block| self.indexes.insert(name, block));
        self.indexes.get(name).map_or_else(read, Ok)
    }
}
