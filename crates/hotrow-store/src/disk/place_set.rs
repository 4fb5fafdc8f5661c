//! A set of places that can outgrow memory: which rows of a disk table have changed. Such a table may declare far more rows
//! than there is room to have a bit for.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    path::Path,
};

use hotrow_backend::{Place, Result, error, host};

/// The places that are kept in memory, before they go to a file.
const MOST_IN_MEMORY: usize = if cfg!(test) { 16 } else { 1 << 19 };

#[derive(Default)]
pub struct PlaceSet {
    /// In no order, and perhaps with repeats.
    recent: Vec<u64>,
    /// How many of `recent` were left when it was last put in order.
    kept: usize,
    /// Nameless files of ascending places, with their counts. Each has less than half the places of the one before.
    runs: Vec<(File, u64)>,
}

impl PlaceSet {
    /// Any files go in `folder`.
    pub fn add(&mut self, places: impl Iterator<Item = Place>, folder: &Path) {
        self.recent.extend(places.map(|place| place.0));
        if self.recent.len() < MOST_IN_MEMORY.max(2 * self.kept) {
            return;
        }
        sort(&mut self.recent);
        // On a full disk the places stay in memory, and the rows' own writes report the failure.
        if self.recent.len() >= MOST_IN_MEMORY / 2 && self.spill(folder).is_ok() {
            self.recent.clear();
        }
        self.kept = self.recent.len();
    }

    /// Writes `recent` and the smallest runs as one run.
    fn spill(&mut self, folder: &Path) -> io::Result<()> {
        let (mut first, mut count) = (self.runs.len(), self.recent.len() as u64);
        while first > 0 && self.runs[first - 1].1 <= 2 * count {
            first -= 1;
            count += self.runs[first].1;
        }
        let (mut file, mut written) = (BufWriter::new(tempfile::tempfile_in(folder)?), 0);
        self.merge_from(first, |place| file.write_all(&place.to_le_bytes()).map(|()| written += 1))?;
        let file = file.into_inner()?;
        self.runs.truncate(first);
        self.runs.push((file, written));
        Ok(())
    }

    /// Passes `visit` the distinct places of `recent`, which is in order, and of the runs from `first` on, in order.
    fn merge_from(&self, first: usize, mut visit: impl FnMut(u64) -> io::Result<()>) -> io::Result<()> {
        let mut walks: Vec<Box<dyn Iterator<Item = io::Result<u64>>>> =
            vec![Box::new(self.recent.iter().copied().map(Ok))];
        for (file, count) in &self.runs[first..] {
            let (mut file, mut bytes) = (BufReader::new(file), [0; 8]);
            file.rewind()?;
            walks.push(Box::new(
                (0..*count).map(move |_| file.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))),
            ));
        }
        let mut heads = walks.iter_mut().map(|walk| walk.next().transpose()).collect::<io::Result<Vec<_>>>()?;
        while let Some(least) = heads.iter().flatten().copied().min() {
            visit(least)?;
            for (head, walk) in heads.iter_mut().zip(&mut walks).filter(|(head, _)| **head == Some(least)) {
                *head = walk.next().transpose()?;
            }
        }
        Ok(())
    }

    /// All the places, in order.
    pub fn list(&mut self) -> Result<Vec<Place>> {
        sort(&mut self.recent);
        let (mut places, most) =
            (Vec::new(), self.recent.len() + self.runs.iter().map(|run| run.1 as usize).sum::<usize>());
        host::check_fits(most * size_of::<Place>())?;
        places.try_reserve_exact(most).map_err(|_| error!(OutOfMemory, "a list of {most} changed rows"))?;
        self.merge_from(0, |place| {
            places.push(Place(place));
            Ok(())
        })?;
        Ok(places)
    }
}

fn sort(places: &mut Vec<u64>) {
    places.sort_unstable();
    places.dedup();
}

#[test]
fn it_keeps_each_place_once_in_few_files_and_loses_none_without_a_disk() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut set, mut expected) = (PlaceSet::default(), std::collections::BTreeSet::new());
    for round in 0..2000 {
        let places = Vec::from_iter((0..rng.usize(..9)).map(|_| Place(rng.u64(..3000) << 30)));
        let has_disk = !(500..600).contains(&round);
        set.add(places.iter().copied(), &folder.path().join(if has_disk { "." } else { "missing" }));
        expected.extend(places);
        assert!(set.runs.len() <= 9);
    }
    assert!(set.recent.len() < 2 * MOST_IN_MEMORY && !set.runs.is_empty());
    assert_eq!(set.list().unwrap(), Vec::from_iter(expected));
}
