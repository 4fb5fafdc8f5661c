//! Opens whatever is at a path, and says what it holds.

use std::{path::Path, sync::Arc};

use hotrow_backend::{Result, error};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    file::{Header, Kind, TablesFile},
    flushed::Flushed,
    holder::Holder,
    shards::{INDEX, Index, Joined},
    tensors::TensorFile,
};
use crate::{Contents, Position, disk::Flush, files::names_in};

/// What kind of thing holds some tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// One safetensors file.
    File,
    /// A folder with the files of a sharded model.
    Shards,
    /// A store.
    Store,
}

/// Tables that are saved, and open for reading.
pub struct Saved<'a> {
    pub(super) holder: Box<dyn Holder + 'a>,
    /// What holds them.
    pub form: Form,
    /// Nothing for a PyTorch state, for plain weights, and for a store that has changed since its last file.
    pub position: Option<Position>,
    /// Set if it holds changes: the position that they apply to.
    pub follows: Option<Position>,
    /// The size of its files.
    pub bytes: u64,
    /// A hash that tells it from whatever else may come to be at its path, unless it is a store.
    pub digest: u64,
}

impl Saved<'static> {
    /// Opens a checkpoint, a change file, a folder of shards or a store.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_or(path, |_| {
            let advice = "fill tables from it, and use what their `save` writes (`save_checkpoint` in Python)";
            Err(error!(
                InvalidInput,
                "it is a safetensors file that does not describe its tables, and no checkpoint; {advice}"
            ))
        })
    }

    /// [`Self::open`], but `describe` is given a file that does not describe its tables.
    pub(super) fn open_or(
        path: &Path,
        describe: impl FnOnce(TensorFile<'static>) -> Result<TablesFile<'static>>,
    ) -> Result<Self> {
        match Self::form_of(path)? {
            Form::File => {
                let file = TensorFile::open(path)?;
                Ok(Self::of_file(match Header::of(&file)? {
                    Some((header, stored)) => TablesFile { file, stored, kind: Kind::Own(header) },
                    None => describe(file)?,
                }))
            }
            Form::Shards => Self::of_shards(path),
            Form::Store => {
                let has_files =
                    || names_in(path).is_ok_and(|names| names.iter().any(|name| name.ends_with(".safetensors")));
                let advice = "name one of its safetensors files, or for a folder of change files use `catch_up`";
                let flush =
                    Flush::open(path).map_err(|error| if has_files() { error.followed_by(advice) } else { error });
                let flush = Arc::new(flush?);
                let (position, bytes) = (flush.contents.position, flush.bytes);
                let holder = Box::new(Flushed::open(path, flush)?);
                Ok(Self { holder, form: Form::Store, position, follows: None, bytes, digest: 0 })
            }
        }
    }

    /// What [`Self::open`] would take `path` for.
    pub fn form_of(path: &Path) -> Result<Form> {
        Ok(match path.metadata()?.is_dir() {
            false => Form::File,
            true if path.join(INDEX).exists() => Form::Shards,
            true => Form::Store,
        })
    }

    fn of_shards(folder: &Path) -> Result<Self> {
        let index = Index::read(folder)?;
        let open = |(name, &position): (&String, &Position)| {
            let path = folder.join(name);
            let opened = Self::form_of(&path).and_then(|form| match form {
                Form::File => Self::open(&path),
                Form::Shards | Form::Store => Err(error!(InvalidInput, "it is a folder")),
            });
            let checked = opened.and_then(|file| match file.position == Some(position) {
                true => Ok(file),
                false => Err(error!(InvalidInput, "it was not saved together with the others")),
            });
            checked.map_err(|error| error.during(format_args!("its file {name:?}")))
        };
        let files = index.files.iter().map(open).collect::<Result<Vec<_>>>()?;
        let follows = Vec::from_iter(files.iter().filter_map(|file| file.follows));
        if ![0, files.len()].contains(&follows.len()) {
            return Err(error!(InvalidInput, "it has both checkpoints and change files"));
        }
        Ok(Self {
            form: Form::Shards,
            position: Some(Position::joined(&Vec::from_iter(index.files.values().copied()))),
            follows: (!follows.is_empty()).then(|| Position::joined(&follows)),
            bytes: files.iter().map(|file| file.bytes).sum(),
            digest: files.iter().fold(0, |digest, file| digest ^ file.digest),
            holder: Box::new(Joined::new(files.into_iter().map(|file| file.holder).collect(), index)?),
        })
    }
}

impl<'a> Saved<'a> {
    pub(super) fn of_file(file: TablesFile<'a>) -> Self {
        let header = if let Kind::Own(header) = &file.kind { Some(header) } else { None };
        let digest =
            |header: &Header| xxh3_64(bytemuck::cast_slice(&Vec::from_iter(header.checksums.values().copied())));
        Self {
            form: Form::File,
            position: header.map(|header| header.position),
            follows: header.and_then(|header| header.follows),
            bytes: file.file.bytes(),
            digest: header.map_or(0, digest),
            holder: Box::new(file),
        }
    }

    /// Its tables.
    pub fn contents(&self) -> &Contents {
        self.holder.contents()
    }

    /// How many rows it has of a table. A store reads them all to find out.
    pub fn count(&self, table: usize) -> Result<u64> {
        self.holder.count(table)
    }

    /// Whether a table's rows that it lacks have their initial values.
    pub(super) fn has_unwritten_rows(&self, table: usize) -> bool {
        self.follows.is_none() && self.holder.is_listed(table) && !self.contents().tables[table].is_keyed()
    }
}
