//! Puts change files in order, by what each says that it follows.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use hotrow_backend::{Error, Result, error};

use super::{Form, Saved};
use crate::Position;

/// Some change files, of any runs.
#[derive(Default)]
pub struct ChangeFiles {
    /// Each file by its own position, under the position that it follows.
    by_follows: BTreeMap<Position, BTreeMap<Position, PathBuf>>,
    unreadable: Option<Error>,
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
        let Some((follows, own)) = saved.follows.zip(saved.position) else { return Ok(false) };
        self.by_follows.entry(follows).or_default().insert(own, path.into());
        Ok(true)
    }

    /// Takes the file that follows `ours`, if there is one. If there is none, it fails if one could not be read, or if one is
    /// later in the run.
    pub fn take_next(&mut self, ours: Option<Position>) -> Result<Option<PathBuf>> {
        let mut next = ours.and_then(|ours| self.by_follows.remove(&ours)).unwrap_or_default().into_values();
        match (next.next(), next.next()) {
            (Some(one), Some(other)) => {
                let [one, other] = [&one, &other].map(|path| path.display());
                Err(error!(InvalidInput, "both {one} and {other} are next, so two trainers have written them"))
            }
            (Some(path), None) => Ok(Some(path)),
            (None, _) => {
                self.unreadable.clone().map_or(Ok(()), Err)?;
                let is_later = |follows: Position| {
                    ours.is_none_or(|ours| ours.run == follows.run && ours.number <= follows.number)
                };
                self.check_none_left(ours, is_later).map(|()| None)
            }
        }
    }

    /// Forgets the files that follow `ours`.
    pub fn remove_next(&mut self, ours: Option<Position>) {
        self.by_follows.retain(|&follows, _| Some(follows) != ours);
    }

    /// Fails with the reason why a file that is left cannot follow `ours`, if what it follows is `wanted`.
    pub fn check_none_left(&self, ours: Option<Position>, wanted: impl Fn(Position) -> bool) -> Result<()> {
        let left = self.by_follows.iter().filter(|(follows, _)| wanted(**follows));
        left.flat_map(|(&follows, paths)| paths.values().map(move |path| (follows, path))).try_for_each(
            |(follows, path)| {
                let refusal = Position::check_is_next(ours, follows);
                refusal.map_err(|error| error.during(format_args!("cannot load changes from {}", path.display())))
            },
        )
    }
}
