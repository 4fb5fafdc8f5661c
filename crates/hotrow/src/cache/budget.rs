//! Sharing one byte budget among groups of different widths.

use hotrow_backend::records::WAYS;

const MOST_WAYS: u64 = 1 << 31;
/// A group is cached whole if that takes no more than this fraction of an even share.
const SMALL_GROUP_DIVISOR: u128 = 16;

/// The ways of each group, given its rows and the bytes of one. Small groups are cached whole. The others all cache
/// the same fraction of their rows, so that narrow rows do not pay for wide ones.
pub fn share_budget(budget: u64, groups: &[(u64, u64)]) -> Vec<u32> {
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
    use super::share_budget;

    #[test]
    fn groups_cache_the_same_fraction_within_the_budget() {
        assert_eq!(share_budget(52_000, &[(1600, 4), (1600, 516)]), [100, 100]);
        assert_eq!(share_budget(0, &[(1600, 4), (1600, 516)]), [0, 0]);
    }

    #[test]
    fn a_small_group_is_cached_whole() {
        assert_eq!(share_budget(100_064, &[(3, 4), (1_000_000, 100)]), [16, 1000]);
    }

    #[test]
    fn a_large_budget_is_not_spent() {
        assert_eq!(share_budget(u64::MAX, &[(20, 4), (1 << 48, 65_536)]), [32, 1 << 31]);
    }
}
