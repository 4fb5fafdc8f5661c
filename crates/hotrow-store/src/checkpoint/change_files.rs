//! Puts change files in order, by what each says that it follows.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use hotrow_backend::{Error, Result, error};

use super::{Form, Saved};
use crate::Position;

/// Some change files, of any runs.
#[derive(Default)]
pub struct ChangeFiles {
    /// By the position that each follows, and then by its own.
    files: BTreeMap<(Position, Position), Listed>,
    unreadable: Option<Error>,
}

struct Listed {
    path: PathBuf,
    steps: u64,
}

impl ChangeFiles {
    /// Adds those among a folder's files whose names end in `.safetensors`, and among its folders of shards.
    pub fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let unlisted = |cause| error!(Io, "cannot list {}: {cause}", folder.display());
        for entry in std::fs::read_dir(folder).map_err(unlisted)? {
            let path = entry.map_err(unlisted)?.path();
            // Copying tools give an unfinished file a hidden name.
            let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            let is_listed = match Saved::form_of(&path) {
                Ok(Form::File) => path.extension().is_some_and(|extension| extension == "safetensors"),
                Ok(Form::Shards) => true,
                Ok(Form::Store) | Err(_) => false,
            };
            // One that has gone meanwhile has been tidied away.
            if let Some(Err(error)) = (is_listed && !is_hidden).then(|| self.add(&path))
                && path.exists()
            {
                self.unreadable = Some(error);
            }
        }
        Ok(())
    }

    /// Adds what is at `path` if it is a change file, and returns whether it is.
    pub fn add(&mut self, path: &Path) -> Result<bool> {
        let saved = Saved::open(path).map_err(|error| error.during(format_args!("cannot read {}", path.display())))?;
        let Some(positions) = saved.follows.zip(saved.position) else { return Ok(false) };
        self.files.insert(positions, Listed { path: path.into(), steps: saved.contents().steps });
        Ok(true)
    }

    /// Takes the file that follows `ours`, if there is just one.
    pub fn take_next(&mut self, ours: Option<Position>) -> Option<PathBuf> {
        let ours = ours?;
        let following =
            self.files.range((ours, Position::default())..).take_while(|((follows, _), _)| *follows == ours);
        let [key] = Vec::from_iter(following.map(|(&key, _)| key))[..] else { return None };
        self.files.remove(&key).map(|listed| listed.path)
    }

    /// Fails if tables at `ours`, after so many `steps`, are missing a file that is left or one that could not be read. They
    /// have [`Self::take_next`]'s files, and have `passed` some earlier positions.
    pub fn check_is_level(&self, ours: Option<Position>, steps: u64, passed: &[Position]) -> Result<()> {
        self.unreadable.clone().map_or(Ok(()), Err)?;
        let passed = BTreeSet::from_iter(passed.iter().chain(&ours));
        self.check_none(ours, |follows, own, listed| {
            let is_later = ours.is_some_and(|ours| ours.run == follows.run && ours.number <= follows.number);
            let is_other_run = ours.is_none_or(|ours| ours.run != follows.run);
            let is_fork = passed.contains(&follows) && !passed.contains(&own);
            (is_later || is_other_run && listed.steps > steps || is_fork).then_some(is_fork)
        })
    }

    /// Whether a file is left that is of another run than `ours`, and has taken at least so many `steps`.
    pub fn has_another_run(&self, ours: Option<Position>, steps: u64) -> bool {
        let run = ours.map(|ours| ours.run);
        self.files.iter().any(|((follows, _), listed)| Some(follows.run) != run && listed.steps >= steps)
    }

    /// Fails if any file is left, with the reason why it cannot follow `ours`.
    pub fn check_none_left(&self, ours: Option<Position>) -> Result<()> {
        self.check_none(ours, |follows, _, _| Some(Some(follows) == ours))
    }

    /// Fails for the first file that is `missed`, which also says whether that is on another branch of the run.
    fn check_none(
        &self,
        ours: Option<Position>,
        missed: impl Fn(Position, Position, &Listed) -> Option<bool>,
    ) -> Result<()> {
        self.files.iter().try_for_each(|(&(follows, own), listed)| {
            let refusal = match missed(follows, own, listed) {
                None => Ok(()),
                Some(true) => Err(Position::fork()),
                Some(false) => Position::check_is_next(ours, follows),
            };
            refusal.map_err(|error| error.during(format_args!("cannot load changes from {}", listed.path.display())))
        })
    }
}
