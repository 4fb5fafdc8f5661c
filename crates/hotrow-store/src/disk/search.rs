//! Finds many rows in a tree's files by their engine keys, with one cursor in each sorted run.
//!
//! `lsm-tree`'s own lookup starts afresh for every key, and caches blocks of rows together with those of indexes. A
//! cursor keeps its current blocks, so that neighbouring keys share them, and leaves the caching of rows to the system.
//! This takes modules that `lsm-tree` hides, which is why its version is pinned exactly.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, binary_heap::PeekMut},
    ops::{ControlFlow, Range, RangeInclusive},
    sync::Arc,
};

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
    space::Space,
    sstable::{Listed, SsTable, decode_key, rows_of, unless_damaged},
};

/// A tree's files at one moment. They stay on disk for as long as this lasts.
#[derive(Default)]
pub struct Snapshot {
    /// The sorted runs, newest first. The files of one are in the order of their keys, and do not overlap.
    runs: Vec<Vec<Arc<SsTable>>>,
    pub space: Space,
}

impl Snapshot {
    /// Makes the snapshot that follows this one. The files that are in both stay open.
    pub fn next<'a>(&self, tree: TreeId, runs: impl Iterator<Item = &'a [Table]>) -> Result<Self> {
        let known: HashMap<_, _> = self.runs.iter().flatten().map(|file| (file.table.id(), file)).collect();
        let sstable = |table: &Table| match known.get(&table.id()) {
            Some(&file) => Ok(file.clone()),
            None => SsTable::new(tree, table).map(Arc::new),
        };
        runs.map(|run| run.iter().map(sstable).collect()).collect::<Result<_>>().map(Self::of)
    }

    /// `runs` are sorted, and the newest is first.
    pub fn of(runs: Vec<Vec<Arc<SsTable>>>) -> Self {
        let space = Space::of(runs.iter().flatten().map(|file| (file.keys.clone(), file.table.metadata.file_size)));
        Self { runs, space }
    }

    pub fn files(&self) -> impl Iterator<Item = &SsTable> {
        self.runs.iter().flatten().map(|file| &**file)
    }

    /// The number of sorted runs. A merge of all the files has one file open from each.
    pub fn run_count(&self) -> usize {
        self.runs.len()
    }

    pub fn search<'a>(&'a self, indexes: &'a IndexCache) -> Search<'a> {
        Search { indexes, runs: self.runs.iter().map(|run| (&run[..], None)).collect() }
    }

    /// Passes `visit` the newest row of each of `keys` that has one, in order. It fails at a damaged block of rows.
    pub fn scan(
        &self,
        indexes: &IndexCache,
        keys: Range<u64>,
        mut visit: impl FnMut(u64, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        let walk = |run| RunWalk { indexes, run, end: keys.end, cursor: None, rows: Vec::new() };
        let (mut walks, mut heads) = (Vec::from_iter(self.runs.iter().map(|run| walk(&run[..]))), BinaryHeap::new());
        for (age, walk) in walks.iter_mut().enumerate() {
            heads.extend(walk.first_from(keys.start)?.map(|key| Reverse((key, age))));
        }
        let mut last = None;
        while let Some(mut head) = heads.peek_mut().filter(|head| head.0.0 < keys.end) {
            let Reverse((key, age)) = *head;
            // An empty row is a tombstone.
            let row = walks[age].rows.pop().filter(|(_, row)| last.replace(key) != Some(key) && !row.is_empty());
            if row.is_some_and(|(_, row)| visit(key, &row).is_break()) {
                break;
            }
            match walks[age].first_from(key + 1)? {
                Some(next) => *head = Reverse((next, age)),
                None => _ = PeekMut::pop(head),
            }
        }
        Ok(())
    }
}

/// What the files have for an engine key.
pub enum Lookup {
    Row(Slice),
    Absent,
    /// Its newest row may be in a block that fails its checksum.
    Damaged,
}

/// Looks up engine keys in any order, and is fastest if they ascend.
pub struct Search<'a> {
    indexes: &'a IndexCache,
    runs: Vec<(&'a [Arc<SsTable>], Option<Cursor<'a>>)>,
}

impl Search<'_> {
    pub fn find(&mut self, key: u64) -> Result<Lookup> {
        let hash = Builder::get_hash(&key.to_be_bytes());
        for (run, current) in &mut self.runs {
            let cursor = match current {
                Some(cursor) if cursor.reader.file.keys.contains(&key) => cursor,
                _ => match run.get(run.partition_point(|file| *file.keys.end() < key)) {
                    Some(file) if file.keys.contains(&key) => current.insert(Cursor::new(file, self.indexes)),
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

/// Goes through one sorted run, a block at a time.
struct RunWalk<'a> {
    indexes: &'a IndexCache,
    run: &'a [Arc<SsTable>],
    /// No file is read for keys from here on, so that damage to those does not fail the scan.
    end: u64,
    cursor: Option<Cursor<'a>>,
    /// What is left of the current block, the last row first.
    rows: Vec<(u64, Slice)>,
}

impl RunWalk<'_> {
    /// The key of the first row from `key` on, which is then the last of `rows`. The earlier ones must have been taken.
    fn first_from(&mut self, key: u64) -> Result<Option<u64>> {
        if self.rows.is_empty() {
            self.run = &self.run[self.run.partition_point(|file| *file.keys.end() < key)..];
            let Some(file) = self.run.first().filter(|file| key.max(*file.keys.start()) < self.end) else {
                return Ok(None);
            };
            self.cursor.take_if(|cursor| *cursor.reader.file.keys.end() < key);
            let cursor = self.cursor.get_or_insert_with(|| Cursor::new(file, self.indexes));
            for row in rows_of(cursor.rows_for(key.max(*file.keys.start()))?.clone()).into_iter().rev() {
                self.rows.push((decode_key(&row.key.user_key)?, row.value));
            }
            self.rows.retain(|&(later, _)| later >= key);
        }
        Ok(self.rows.last().map(|&(key, _)| key))
    }
}

/// The filter, index or row block that a cursor used last, with a range of keys that the block is known to cover.
#[derive(Default)]
struct CurrentBlock(Option<(RangeInclusive<u64>, Block)>);

impl CurrentBlock {
    /// The block that covers `key`. If it is not the current one, `fetch` returns its last key and the block.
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
    filter: CurrentBlock,
    index: CurrentBlock,
    rows: CurrentBlock,
}

impl<'a> Cursor<'a> {
    fn new(file: &'a SsTable, indexes: &'a IndexCache) -> Self {
        let [filter, index, rows] = Default::default();
        Self { reader: Reader { file, indexes }, filter, index, rows }
    }

    /// Finds the row of a key within the file's range. Damage to the filter or the index costs only time.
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
        let rows = DataBlock::new(self.rows_for(key)?.clone());
        Ok(rows.point_read(&key.to_be_bytes(), SeqNo::MAX).map(|entry| entry.value))
    }

    /// The first block of rows that ends at or after a key within the file's range.
    fn rows_for(&mut self, key: u64) -> Result<&Block> {
        let (reader, regions) = (&self.reader, &self.reader.file.table.regions);
        self.rows.block_for(key, || {
            let index = self.index.block_for(key, || reader.follow(regions.tli, key, BlockType::Index));
            let (last, handle) = match unless_damaged(index)? {
                Some(index) => entry_for(index, key)?,
                None => {
                    let blocks = reader.file.walked()?;
                    *blocks.get(blocks.partition_point(|&(last, _)| last < key)).ok_or(Error::InvalidHeader("index"))?
                }
            };
            Ok((last, reader.file.read(handle, BlockType::Data)?))
        })
    }
}

fn entry_for(index: &Block, key: u64) -> Result<Listed> {
    let index = IndexBlock::new(index.clone());
    let mut entries = index.iter();
    entries.seek(&key.to_be_bytes(), SeqNo::MAX);
    let entry = entries.next().ok_or(Error::InvalidHeader("index"))?.materialize(index.as_slice());
    Ok((decode_key(entry.end_key())?, entry.into_inner()))
}

/// Reads the blocks of a file's index and filter, through their cache.
struct Reader<'a> {
    file: &'a SsTable,
    indexes: &'a IndexCache,
}

impl Reader<'_> {
    /// Looks `key` up in the top-level index at `top`. Returns the last key of the block that covers it, and that
    /// block.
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
