//! How the speed of one series of runs has moved.

use std::collections::BTreeMap;

use crate::{Measurement, Run, comparison::MARGIN};

/// One run.
pub struct Point<'a> {
    pub run: &'a Run,
    /// The geometric mean, over the cases so far, of each one's speed now against its first.
    pub speed: f64,
    /// The cases that fell back since they last ran, with how many times as long they take.
    pub regressions: Vec<(&'a str, f64)>,
}

/// The runs have one key, and are in order. Cases with a single sample have no spread to judge by, and are left out.
pub fn trend<'a>(runs: &[&'a Run]) -> Vec<Point<'a>> {
    let mut first_and_last = BTreeMap::<_, [&Measurement; 2]>::new();
    let point = |&run: &&'a Run| {
        let mut regressions = Vec::new();
        for (name, now) in run.results.iter().filter(|(_, now)| now.samples_us.len() > 1) {
            let [_, last] = first_and_last.entry((name, &now.shape)).or_insert([now; 2]);
            let before = std::mem::replace(last, now);
            if now.samples_us.iter().all(|new| before.samples_us.iter().all(|old| new / old > MARGIN)) {
                regressions.push((&**name, now.wall_us / before.wall_us));
            }
        }
        let logs: f64 = first_and_last.values().map(|[first, last]| (first.wall_us / last.wall_us).ln()).sum();
        Point { run, speed: (logs / first_and_last.len().max(1) as f64).exp(), regressions }
    };
    runs.iter().map(point).collect()
}

#[test]
fn a_regression_is_marked_even_while_the_mean_improves() {
    use crate::testing::run;
    let mut runs = [
        run("AMD", "a", &[("x", 8.0), ("y", 8.0)]),
        run("AMD", "b", &[("x", 1.0), ("y", 16.0)]),
        run("AMD", "c", &[("y", 16.5)]),
        run("AMD", "d", &[("y", 99.0)]),
    ];
    runs[3].results["y"].shape = "other".into();
    let points = trend(&runs.each_ref());
    assert_eq!(
        points.iter().map(|point| &point.regressions[..]).collect::<Vec<_>>(),
        [&[][..], &[("y", 2.0)], &[], &[]]
    );
    approx::assert_relative_eq!(points[1].speed, 2.0, epsilon = 1e-12);
    approx::assert_relative_eq!(points[2].speed, 2.0 * (16.0f64 / 16.5).sqrt(), epsilon = 1e-12);
}
