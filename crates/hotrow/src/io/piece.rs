//! Copying a bounded number of rows between the host and wherever they are: their slots, their home, or both.

use hotrow_backend::{
    Buffer, Download, Memory, Place, RowFormat, RowOrder, Rows, Slot, Slots, Stream,
    kernel::{Direction, MoveList, MoveRows, Packed, Route, Sought},
    records::{Move, move_list_bytes},
};

use crate::{
    Result,
    cache::{Cache, Home},
    heap::zeroed,
    home::{Path, moves_of},
    memory::Allocator,
    pipeline::Pipeline,
};

const PIECE_BYTES: usize = 32 << 20;
/// A disk takes about as long for a narrow row as for a wide one, and a call can be interrupted only between pieces.
const MOST_PIECE_ROWS: usize = 1 << 17;

/// Which copy of a cached row to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Version {
    Newest,
    /// The copy at home, whatever the cache holds.
    #[cfg(feature = "internals")]
    AtHome,
}

/// Device memory through which some rows of one group pass: a list of them, and their packed words. Its methods take
/// at most [`Self::room`] distinct places, and need the pipeline to be idle.
pub struct Piece {
    pub group: usize,
    list: Buffer,
    rows: Rows,
}

impl Piece {
    /// Makes room for `count` rows, or for as many as one piece may hold. `format` may leave out their state.
    pub fn new(pipeline: &Pipeline, group: usize, count: usize, format: RowFormat) -> Result<Self> {
        let launcher = pipeline.launcher();
        let bytes = PIECE_BYTES.min(launcher.info().limits.binding_bytes / 2);
        let rows = count.min(bytes / (4 * format.packed_pitch()).max(size_of::<Move>())).clamp(1, MOST_PIECE_ROWS);
        Ok(Self {
            group,
            list: launcher.allocate("a list of rows", move_list_bytes(rows), Memory::Device)?,
            rows: Allocator::new(launcher).rows(
                "a copy of rows",
                rows as u64,
                format,
                RowOrder::Packed,
                Memory::Device,
            )?,
        })
    }

    /// How many rows it holds.
    pub fn room(&self) -> usize {
        self.rows.count() as usize
    }

    pub fn format(&self) -> RowFormat {
        self.rows.format
    }

    /// Waits, and returns the packed words of the rows at `places`. A cached row's slot overrides its home.
    pub fn read(&self, pipeline: &Pipeline, places: &[Place], version: Version) -> Result<Vec<u32>> {
        let (home, format) = (self.home(pipeline), self.format());
        match home {
            None => {}
            Some(Home::Kernels(rows)) => self.move_home(pipeline, rows, places, Direction::In)?,
            Some(Home::Workers(rows)) => {
                let mut words = vec![0; places.len() * format.packed_pitch()];
                rows.read(&moves_of(places), &mut words, format)?;
                pipeline.launcher().upload(self.buffer(), 0, &words)?;
            }
        }
        if version == Version::Newest || home.is_none() {
            self.move_slots(pipeline, &self.upload_list(pipeline, places)?, Direction::Out, format.state > 0)?;
        }
        let words = self.download(pipeline, places.len())?;
        match pipeline.store().map(|store| store.unfetched()).filter(|unfetched| !unfetched.is_empty()) {
            Some(unfetched) if words.chunks(format.packed_pitch()).any(|row| format.is_unfetched(row)) => {
                Err(unfetched.cause())
            }
            _ => Ok(words),
        }
    }

    /// Replaces the rows at `places` with packed `words`, at home and in their slots, and waits.
    pub fn write(&self, pipeline: &Pipeline, places: &[Place], words: &[u32]) -> Result<()> {
        // Uploads would otherwise queue up without bound.
        self.queue_write(pipeline, places, words).and_then(|()| pipeline.launcher().wait_idle())
    }

    /// [`Self::write`], on the compute stream and with no wait.
    pub fn queue_write(&self, pipeline: &Pipeline, places: &[Place], words: &[u32]) -> Result<()> {
        pipeline.launcher().upload(self.buffer(), 0, words)?;
        match self.home(pipeline) {
            None => {}
            Some(Home::Kernels(rows)) => self.move_home(pipeline, rows, places, Direction::Out)?,
            Some(Home::Workers(rows)) => rows.write(&moves_of(places), words, self.format())?,
        }
        self.move_all_slots(pipeline, &self.upload_list(pipeline, places)?, Direction::In)
    }

    /// Waits, and returns what the cache holds of the rows at `places`, with zeros for what it does not.
    pub fn read_cached(&self, pipeline: &Pipeline, places: &[Place]) -> Result<Vec<u32>> {
        let list = self.upload_list(pipeline, places)?;
        pipeline.launcher().upload(self.buffer(), 0, &zeroed::<u32>(places.len() * self.format().packed_pitch())?)?;
        self.move_all_slots(pipeline, &list, Direction::Out)?;
        self.download(pipeline, places.len())
    }

    /// Replaces what the cache holds of the rows at `places`, and leaves their home alone.
    pub fn write_cached(&self, pipeline: &Pipeline, places: &[Place], words: &[u32]) -> Result<()> {
        let list = self.upload_list(pipeline, places)?;
        pipeline.launcher().upload(self.buffer(), 0, words)?;
        self.move_all_slots(pipeline, &list, Direction::In)
    }

    /// Nothing for a group of device tables.
    fn cache<'a>(&self, pipeline: &'a Pipeline) -> Option<&'a Cache> {
        pipeline.cache().filter(|cache| cache.shape().group(self.group).is_some())
    }

    fn home<'a>(&self, pipeline: &'a Pipeline) -> Option<Home<'a>> {
        pipeline.cache()?.home(self.group)
    }

    fn buffer(&self) -> &Buffer {
        &self.rows.pages[0].buffer
    }

    fn download(&self, pipeline: &Pipeline, rows: usize) -> Result<Vec<u32>> {
        let mut words = zeroed(rows * self.format().packed_pitch())?;
        let into = bytemuck::cast_slice_mut(&mut words);
        pipeline.launcher().download(&mut [Download { buffer: self.buffer(), offset: 0, into }])?;
        Ok(words)
    }

    /// Lists `places` on the device. A device table's moves have their rows' slots. A cached table's have their
    /// position in the piece, as its home needs, until [`Self::move_slots`] looks the slots up.
    fn upload_list(&self, pipeline: &Pipeline, places: &[Place]) -> Result<MoveList> {
        let (launcher, mut moves) = (pipeline.launcher(), moves_of(places));
        if self.cache(pipeline).is_none() {
            moves.iter_mut().for_each(|listed| listed.slot = Slot::fixed(listed.place));
        }
        launcher.upload(&self.list, 0, &[moves.len() as u32])?;
        launcher.upload(&self.list, size_of::<Move>(), &moves)?;
        Ok(MoveList::unsorted(&self.list, moves.len()))
    }

    /// Copies in to the piece from the rows' `home`, or out to it, wherever they now lie there.
    fn move_home(&self, pipeline: &Pipeline, home: &Rows, places: &[Place], direction: Direction) -> Result<()> {
        let (launcher, moves) = (pipeline.launcher(), self.upload_list(pipeline, places)?);
        let swaps = |cache: &&Cache| cache.shape().group(self.group).is_some_and(|group| group.path == Path::Swapping);
        pipeline
            .cache()
            .filter(swaps)
            .map_or(Ok(()), |cache| cache.find_rows(launcher, self.group, &moves, Sought::Places))?;
        launcher.run(
            Stream::Compute,
            move_rows(moves, self.rows.clone().into(), home.clone(), direction, self.format().state > 0),
        )
    }

    /// Copies between the piece and the listed rows' slots. Of a weights-only row it copies the weights.
    fn move_all_slots(&self, pipeline: &Pipeline, moves: &MoveList, direction: Direction) -> Result<()> {
        let with_state = self.format().state > 0;
        if with_state && self.cache(pipeline).is_some() {
            self.move_slots(pipeline, moves, direction, false)?;
        }
        self.move_slots(pipeline, moves, direction, with_state)
    }

    /// Copies between the piece and the listed rows' slots. If `with_state` is set, it leaves weights-only rows out.
    fn move_slots(&self, pipeline: &Pipeline, moves: &MoveList, direction: Direction, with_state: bool) -> Result<()> {
        let (launcher, format) = (pipeline.launcher(), self.format());
        if let Some(cache) = self.cache(pipeline) {
            cache.find_rows(
                launcher,
                self.group,
                moves,
                if with_state { Sought::SlotsWithState } else { Sought::Slots },
            )?;
        }
        let (positions, cell_words) = (0..moves.capacity as u32, format.packed_pitch() as u32);
        let packed = Some(Packed { buffer: self.buffer().clone(), positions, cell_words, has_state: format.state > 0 });
        let kernel =
            move_rows(moves.clone(), pipeline.slots(self.group).clone(), Rows::none(format), direction, with_state);
        launcher.run(Stream::Compute, MoveRows { packed, ..kernel })
    }
}

/// The kernel for an unsorted list of one group's moves.
pub(super) fn move_rows(moves: MoveList, slots: Slots, home: Rows, direction: Direction, with_state: bool) -> MoveRows {
    let routes = [Route { buckets: 0..1, bucket_bits: 63, slots, home, swaps: false }].into();
    MoveRows { moves, routes, packed: None, direction, with_state, only_reads: direction == Direction::In }
}
