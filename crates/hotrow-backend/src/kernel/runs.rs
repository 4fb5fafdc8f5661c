//! The kernel that checks that each distinct row of a batch has arrived.

use std::sync::Arc;

use super::{Accesses, BatchIndex, Description, Mode, Report};
use crate::{Result, Slots};

/// Refuses a batch if the slot of one of a group's rows starts with [`crate::records::UNFETCHED`].
#[derive(Clone)]
pub struct CheckRows {
    /// The planned batch, whose rows have arrived.
    pub index: Arc<BatchIndex>,
    /// The group's number.
    pub group: usize,
    /// The group's live rows.
    pub slots: Slots,
    /// Whether the batch needs its rows' optimizer state, which may have been fetched apart from their weights.
    pub with_state: bool,
    /// Where the lowest unfetched row is reported, unless the batch had already failed.
    pub report: Report,
}

impl Description for CheckRows {
    fn is_empty(&self) -> bool {
        self.index.ids == 0
    }

    fn check(&self) -> Result<()> {
        self.index.check_runs()
    }

    fn accesses(&self) -> Accesses {
        Accesses::default()
            .reads([&self.index.runs, &self.index.group_runs])
            .touches(Mode::Read, self.index.live_rows(), self.slots.regions())
            .writes([&self.index.verdict])
            .writes([&self.report])
    }
}
