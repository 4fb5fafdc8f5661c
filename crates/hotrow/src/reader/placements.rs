//! Where a file's tables go if the caller does not say: the smallest on the device, the next in host memory, and the rest on
//! disk.

use std::collections::HashMap;

use hotrow_backend::{Info, host};

use crate::Placement;

/// A tier gives this share of its memory, which leaves room for the second version that a refresh makes.
const SHARE: f64 = 0.4;
/// The size of a memory whose driver does not give it.
const UNKNOWN_BYTES: u64 = 4 << 30;
/// The default cache has this share of the host tables' bytes, and at most this share of the device's memory.
const CACHED_SHARE: f64 = 0.1;
/// What a disk table counts as for the cache, since it may declare a vast space of unused ids.
const MOST_DISK_TABLE_BYTES: u64 = 10 << 30;

/// Tables that get one placement.
pub struct Candidate {
    pub names: Vec<String>,
    pub bytes: u64,
    pub fits_slots: bool,
}

/// The placement of each table by name, and the bytes of the device's cache.
#[derive(Default)]
pub struct Placements {
    pub by_name: HashMap<String, Placement>,
    pub cache_bytes: u64,
}

impl Placements {
    /// Places all the tables as `wanted`, if that is given. No table goes on the device unless it `uses_device`.
    ///
    /// After an `earlier` version, a table moves only if it has outgrown the device. Free host memory says little then, since
    /// that version takes some, and a live server should not find itself on disk.
    pub fn choose(
        info: &Info,
        candidates: &[Candidate],
        wanted: Option<Placement>,
        uses_device: bool,
        earlier: Option<&Self>,
    ) -> Self {
        let share = |bytes: u64, share: f64| (bytes as f64 * share) as u64;
        let (device_bytes, host_bytes) =
            (info.memory_bytes.unwrap_or(UNKNOWN_BYTES), host::free_bytes().unwrap_or(UNKNOWN_BYTES));
        let mut room = [if uses_device { share(device_bytes, SHARE) } else { 0 }, share(host_bytes, SHARE)];
        let (mut chosen, mut cached) = (Self::default(), 0_u64);
        let mut candidates = Vec::from_iter(candidates);
        candidates.sort_by_key(|candidate| candidate.bytes);
        for &Candidate { ref names, bytes, fits_slots } in candidates {
            let mut take = |tier: usize| room[tier].checked_sub(bytes).map(|left| room[tier] = left).is_some();
            let before = earlier.and_then(|earlier| earlier.by_name.get(&names[0]).copied());
            let may_use_device = fits_slots && uses_device;
            let placement = wanted.unwrap_or_else(|| match before {
                Some(Placement::Device) if may_use_device && (!info.has_link() || take(0)) => Placement::Device,
                Some(Placement::Device | Placement::Host) => Placement::Host,
                None if may_use_device && take(usize::from(!info.has_link())) => Placement::Device,
                None if take(1) => Placement::Host,
                _ => Placement::Disk,
            });
            cached = cached.saturating_add(match placement {
                Placement::Device => 0,
                Placement::Host => bytes,
                Placement::Disk => bytes.min(MOST_DISK_TABLE_BYTES),
            });
            chosen.by_name.extend(names.iter().map(|name| (name.clone(), placement)));
        }
        Self { cache_bytes: if info.has_link() { share(cached.min(device_bytes), CACHED_SHARE) } else { 0 }, ..chosen }
    }
}

#[test]
fn a_table_moves_only_when_it_outgrows_the_device() {
    use Placement::{Device, Disk, Host};
    let cpu = crate::Device::open(crate::BackendKind::Cpu).unwrap();
    let gpu = Info { uses_host_memory: false, memory_bytes: Some(1000), ..cpu.launcher().info().clone() };
    let (mut earlier, names) = (None, ["a", "b", "c"]);
    for (sizes, expected, cache_bytes) in [
        ([100, 200, 200], [Device, Device, Host], 20),
        ([300, 200, 200], [Host, Device, Host], 50),
        ([1, 1, u64::MAX], [Host, Device, Host], 100),
    ] {
        let candidate = |(name, bytes): (&str, u64)| Candidate { names: vec![name.into()], bytes, fits_slots: true };
        let candidates = Vec::from_iter(names.into_iter().zip(sizes).map(candidate));
        let chosen = Placements::choose(&gpu, &candidates, None, true, earlier.as_ref());
        assert_eq!((names.map(|name| chosen.by_name[name]), chosen.cache_bytes), (expected, cache_bytes));
        let afresh = Placements::choose(&gpu, &candidates, None, true, None);
        assert_eq!(afresh.by_name["c"] == Disk, sizes[2] == u64::MAX);
        earlier = Some(chosen);
    }
}
