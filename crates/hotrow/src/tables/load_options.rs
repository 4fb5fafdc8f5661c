//! The ways in which a checkpoint may differ from the tables that load it.

use hotrow_store::checkpoint::Fitting;

/// The settings of [`crate::Tables::load_with`]. By default the file must have the same tables and kind of optimizer.
///
/// ```
/// use hotrow::{Device, LoadOptions, Table, Tables};
///
/// let (device, folder) = (Device::best()?, tempfile::tempdir()?);
/// let path = folder.path().join("model.safetensors");
/// Tables::builder(&device).table(Table::new("item", 100, 8)).build()?.save(&path)?;
///
/// let mut next = Tables::builder(&device).table(Table::new("product", 150, 8)).table(Table::new("shop", 9, 8)).build()?;
/// next.load_with(&path, &LoadOptions::default().rename("item", "product").keep_missing_tables(true))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions(pub(crate) Fitting);

impl LoadOptions {
    /// Whether the file may have further tables, which are then left out.
    pub fn skip_extra_tables(self, skips_extra_tables: bool) -> Self {
        Self(Fitting { skips_extra_tables, ..self.0 })
    }

    /// Whether the file may lack tables. Those then stay as they are, and so does the seed.
    pub fn keep_missing_tables(self, keeps_missing_tables: bool) -> Self {
        Self(Fitting { keeps_missing_tables, ..self.0 })
    }

    /// Loads the file's table called `saved` into the table called `name`.
    pub fn rename(mut self, saved: impl Into<String>, name: impl Into<String>) -> Self {
        self.0.saved_names.insert(name.into(), saved.into());
        self
    }

    /// Whether to take the weights alone, whatever the file's optimizer. The state and the step counter then become zero, and
    /// the learning rates stay.
    pub fn reset_optimizer(self, resets_optimizer: bool) -> Self {
        Self(Fitting { resets_optimizer, ..self.0 })
    }

    /// Whether the tables are not to be trained, so that another optimizer is no mismatch.
    #[cfg(feature = "binding")]
    #[doc(hidden)]
    pub fn frozen(self, is_frozen: bool) -> Self {
        Self(Fitting { is_frozen, ..self.0 })
    }
}
