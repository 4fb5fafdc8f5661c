//! Where a cached group's rows are when they are not in the cache: host memory or disk. Also the [`Store`], which is
//! the home of disk tables and keeps all tables from one run to the next.

mod changes;
mod host_rows;
mod marks;
mod path;
mod store;

pub use changes::{ChangedRows, Changes, Owned, SavedPool};
pub use host_rows::{HostRows, moves_of};
pub use path::{Chooser, MAP_BYTES_A_ROW, Path};
pub use store::{Store, StoreSettings, StoreStats};
