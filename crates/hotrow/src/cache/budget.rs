//! Sharing one byte budget among groups of different widths.

use hotrow_backend::records::WAYS;

const MOST_WAYS: u64 = 1 << 31;
/// A group is cached whole if that takes no more than this fraction of an even share.
const SMALL_GROUP_DIVISOR: u128 = 16;

/// A vast group counts as no larger than this many budgets, or than the largest host group if that is more.
const MOST_DISK_BUDGETS: u64 = 16;

/// A group that wants a share.
#[derive(Clone, Copy)]
pub struct Claim {
    pub rows: u64,
    pub row_bytes: u64,
    /// A disk table may declare a vast space of ids, nearly all unused, and a keyed table may grow to any size. A share by
    /// such rows would starve the others.
    pub is_vast: bool,
}

/// How many rows each group may cache.
pub fn share_budget(budget: u64, claims: &[Claim]) -> Vec<u32> {
    let hosted = claims.iter().filter(|claim| !claim.is_vast).map(|claim| claim.rows.saturating_mul(claim.row_bytes));
    let most_bytes = hosted.fold(budget.saturating_mul(MOST_DISK_BUDGETS), u64::max);
    let counted = |claim: &Claim| (claim.rows.min(most_bytes / claim.row_bytes), claim.row_bytes);
    share_evenly(budget, &claims.iter().map(counted).collect::<Vec<_>>())
}

/// `groups` has each group's number of rows and the bytes of one. Small groups are cached whole. The others all cache
/// the same fraction of their rows, so that narrow rows do not pay for wide ones.
fn share_evenly(budget: u64, groups: &[(u64, u64)]) -> Vec<u32> {
    let whole = |&(rows, _): &(u64, u64)| u128::from(rows.next_multiple_of(WAYS.into()));
    let bytes = |group: &(u64, u64)| whole(group) * u128::from(group.1);
    let is_small = |group: &(u64, u64)| bytes(group) * SMALL_GROUP_DIVISOR * groups.len() as u128 <= budget.into();
    let left = u128::from(budget) - groups.iter().filter(|group| is_small(group)).map(bytes).sum::<u128>();
    let wanted: u128 = groups.iter().filter(|group| !is_small(group)).map(bytes).sum();
    let ways = |group| if is_small(group) { whole(group) } else { whole(group) * left.min(wanted) / wanted };
    groups.iter().map(|group| ways(group).min(MOST_WAYS.into()) as u32).collect()
}

#[cfg(test)]
mod tests {
    use super::{Claim, share_budget, share_evenly};

    #[test]
    fn groups_cache_the_same_fraction_within_the_budget() {
        assert_eq!(share_evenly(52_000, &[(1600, 4), (1600, 516)]), [100, 100]);
        assert_eq!(share_evenly(0, &[(1600, 4), (1600, 516)]), [0, 0]);
    }

    #[test]
    fn a_small_group_is_cached_whole() {
        assert_eq!(share_evenly(100_064, &[(3, 4), (1_000_000, 100)]), [16, 1000]);
    }

    #[test]
    fn a_large_budget_is_not_spent() {
        assert_eq!(share_evenly(u64::MAX, &[(20, 4), (1 << 48, 65_536)]), [32, 1 << 31]);
    }

    #[test]
    fn a_vast_disk_group_leaves_room_for_the_others() {
        let claim = |rows, is_vast| Claim { rows, row_bytes: 10, is_vast };
        assert_eq!(share_budget(1000, &[claim(1600, false), claim(1 << 48, true)]), [50, 50]);
        assert_eq!(share_budget(1000, &[claim(160_000, false), claim(1 << 48, true)]), [50, 50]);
        assert_eq!(share_budget(1000, &[claim(400, true), claim(1 << 48, true)]), [20, 80]);
        assert_eq!(share_budget(0, &[claim(1 << 48, true)]), [0]);
    }
}
