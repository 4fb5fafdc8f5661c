//! Choosing how a cached group's rows travel between their home and the device.

use hotrow_backend::{HostAccess, Info, RowFormat};

/// The map of places has this many bytes for each row.
pub const MAP_BYTES_A_ROW: u64 = 4;
/// A map of up to this size is always worth its memory.
const SMALL_MAP_BYTES: u64 = 64 << 20;
/// A map is worth its memory if the rows are at least this many times as large.
const ROWS_TO_MAP: u64 = 64;
/// All the maps together take no more than this fraction of the device's memory.
const DEVICE_TO_MAPS: u64 = 8;
/// With fewer threads than this, even narrow rows are staged more slowly than a kernel swaps them.
const LEAST_STAGING_THREADS: usize = 8;

/// Who moves a group's rows. This changes speed and memory, and never a result or a count of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// A kernel, which writes each victim where it has just read a miss. It needs a map of places on the device.
    Swapping,
    /// A kernel. Each row keeps its own place.
    Direct,
    /// Worker threads, through staging buffers. No kernel reaches the home, so it need not be page-locked.
    Staged,
}

/// Chooses the paths of a set's groups of host tables, one after another.
pub struct Chooser<'a> {
    info: &'a Info,
    threads: usize,
    /// The path that a test asks for, which is taken if the device has it.
    wanted: Option<Path>,
    /// What the maps of the remaining groups may take.
    map_bytes_left: u64,
}

impl<'a> Chooser<'a> {
    pub fn new(info: &'a Info, threads: usize, wanted: Option<Path>) -> Self {
        // The groups share one buffer, which kernels index with 32 bits.
        let indexable = (info.limits.binding_bytes as u64).min(MAP_BYTES_A_ROW * u64::from(u32::MAX - 1));
        let map_bytes_left = info.memory_bytes.map_or(indexable, |bytes| indexable.min(bytes / DEVICE_TO_MAPS));
        Self { info, threads, wanted, map_bytes_left }
    }

    /// The path of a group with `rows` and `ways`. It `has_victims` unless it is never trained, or is cached whole.
    pub fn choose(&mut self, rows: u64, ways: u32, format: RowFormat, has_victims: bool) -> Path {
        let (map_bytes, row_bytes) = (rows.saturating_mul(MAP_BYTES_A_ROW), format.bytes() as u64);
        let worth = SMALL_MAP_BYTES.max(u64::from(ways) * row_bytes).max(rows.saturating_mul(row_bytes) / ROWS_TO_MAP);
        let fits = map_bytes <= self.map_bytes_left;
        // Workers are faster than a kernel only for narrow rows, and only beside a device that can wait for them.
        let workers_win = map_bytes > worth && self.threads >= LEAST_STAGING_THREADS || has_victims && !fits;
        let fastest = match self.info.host_access {
            // Such a device has no link to spare, and the map would only add a scattered access.
            _ if !self.info.has_link() => Path::Direct,
            HostAccess::Shared if workers_win => Path::Staged,
            HostAccess::Shared | HostAccess::Kernels | HostAccess::None => Path::Swapping,
        };
        match self.wanted.unwrap_or(fastest) {
            _ if self.info.host_access == HostAccess::None => Path::Staged,
            Path::Swapping if has_victims && fits => {
                self.map_bytes_left -= map_bytes;
                Path::Swapping
            }
            Path::Swapping | Path::Direct => Path::Direct,
            Path::Staged => Path::Staged,
        }
    }
}

#[test]
fn a_group_swaps_unless_its_map_would_be_too_large() {
    use Path::{Direct, Staged, Swapping};
    let gpu = Info {
        name: String::new(),
        vendor: String::new(),
        driver: String::new(),
        wave: None,
        emulated: false,
        uses_host_memory: false,
        probe_bytes: 0,
        memory_bytes: Some(8 << 30),
        shared_queue: false,
        host_access: HostAccess::Shared,
        limits: hotrow_backend::Limits::NONE,
    };
    let paths = |info: &Info, threads, groups: &[(u64, u32, u32)]| {
        let mut chooser = Chooser::new(info, threads, None);
        let format = |width| RowFormat { encoding: hotrow_backend::Encoding::F32, width, state: 1 };
        Vec::from_iter(groups.iter().map(|&(rows, ways, width)| chooser.choose(rows, ways, format(width), true)))
    };
    let (small, wide, narrow, well_cached) =
        ((1 << 24, 0, 4), (1 << 26, 0, 64), (1 << 26, 1 << 20, 32), (1 << 26, 1 << 22, 32));
    assert_eq!(paths(&gpu, 16, &[small, wide, narrow, well_cached]), [Swapping, Swapping, Staged, Swapping]);
    assert_eq!(paths(&gpu, 2, &[narrow; 5]), [Swapping, Swapping, Swapping, Swapping, Staged]);
    let wgpu = Info { host_access: HostAccess::Kernels, ..gpu.clone() };
    assert_eq!(paths(&wgpu, 16, &[narrow, (1 << 28, 0, 64)]), [Swapping, Direct]);
    assert_eq!(paths(&Info { host_access: HostAccess::None, ..gpu.clone() }, 16, &[wide]), [Staged]);
    assert_eq!(paths(&Info { uses_host_memory: true, ..gpu }, 16, &[wide, narrow]), [Direct, Direct]);
}
