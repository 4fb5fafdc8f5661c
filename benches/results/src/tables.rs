//! The tables of a Markdown page, written from the history. docs/benchmarks.md describes their markers.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use indexmap::{IndexMap, IndexSet};
use regex::Regex;

use crate::{
    History, Run, figure,
    text::{in_markdown, percent},
};

const START: &str = "<!-- table ";
const START_END: &str = " -->\n";
const END: &str = "<!-- end -->";

/// `page` with what is between each pair of markers written afresh.
pub fn fill_tables(page: &str, history: &History) -> Result<String> {
    ensure!(page.contains(START), "it has no table's marker");
    let mut parts = page.split(START);
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (request, rest) = part.split_once(START_END).context("a table's marker is not closed")?;
        let (_, after) = rest.split_once(END).with_context(|| format!("no {END} follows the table {request}"))?;
        let table = || match request {
            "machines" => Ok(machines(history)),
            _ => serde_json::from_str::<Request>(request)?.table(history),
        };
        let table = table().with_context(|| format!("cannot write the table {request}"))?;
        filled.extend([START, request, START_END, &table, END, after]);
    }
    Ok(filled)
}

fn markdown(headings: Vec<String>, rows: Vec<Vec<String>>) -> String {
    let line = |cells: &Vec<String>| format!("| {} |\n", cells.join(" | "));
    format!("{}{}|\n{}", line(&headings), "|---".repeat(headings.len()), rows.iter().map(line).collect::<String>())
}

fn machines(history: &History) -> String {
    let row = |runs: Vec<&Run>| {
        let (Run { key, ceilings, .. }, mut cells) = (runs.last().filter(|run| !run.key.emulated)?, Vec::new());
        cells.extend([&key.device, &key.backend, &key.driver, &key.host].map(|text| in_markdown(text)));
        cells.extend(ceilings.iter().flat_map(|ceilings| [ceilings.memory, ceilings.link].map(figure)));
        Some(cells)
    };
    let headings = ["Device", "Backend", "Driver", "Host", "Memory, GB/s", "Link, GB/s"];
    markdown(headings.map(Into::into).into(), history.current_series().into_values().filter_map(row).collect())
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    /// Part of the device's name.
    device: String,
    /// A regular expression for the results' names.
    rows: String,
    /// Each column's heading, and its description for [`Column::parse`].
    columns: IndexMap<String, String>,
}

struct Column<'a> {
    backend: &'a str,
    figure: &'a str,
    /// The peer whose figure to show, instead of hotrow's.
    of: Option<&'a str>,
    /// The peer to show the speed-up over.
    versus: Option<&'a str>,
}

impl<'a> Column<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        Ok(match text.split(' ').collect::<Vec<_>>()[..] {
            [backend, figure] => Self { backend, figure, of: None, versus: None },
            [backend, figure, "of", peer] => Self { backend, figure, of: Some(peer), versus: None },
            [backend, figure, "vs", peer] => Self { backend, figure, of: None, versus: Some(peer) },
            [backend, figure, "of", peer, "vs", other] => Self { backend, figure, of: Some(peer), versus: Some(other) },
            _ => bail!("{text:?} is not `BACKEND FIGURE`, then perhaps `of PEER`, then perhaps `vs PEER`"),
        })
    }

    fn cell(&self, run: &Run, name: &str) -> Option<String> {
        let value = match self.of {
            Some(peer) => run.of_peer(peer, name)?.get(self.figure)?.as_f64()?,
            None => serde_json::to_value(run.results.get(name)?).ok()?[self.figure].as_f64()?,
        };
        let shown = if self.figure == "ceiling_share" { percent(value) } else { figure(value) };
        let time_of = |peer| run.of_peer(peer, name)?["wall_us"].as_f64();
        let speed_up = self.versus.and_then(|rival| match self.of {
            Some(peer) => Some(time_of(rival)? / time_of(peer)?),
            None => run.speed_up(rival, name),
        });
        Some(speed_up.map_or(shown.clone(), |speed_up| format!("{shown} ({speed_up:.2}x)")))
    }
}

impl Request {
    fn table(&self, history: &History) -> Result<String> {
        let columns = self.columns.values().map(|text| Column::parse(text)).collect::<Result<Vec<_>>>()?;
        let peers_for = |run: &Run| {
            let backend = run.key.backend.clone();
            columns
                .iter()
                .filter(move |column| column.backend == backend)
                .flat_map(|column| column.of.into_iter().chain(column.versus))
        };
        // A backend's cells in a row all come from one run, which has every peer that they name.
        let serves = |run: &&Run| {
            let is_wanted = columns.iter().any(|column| column.backend == run.key.backend);
            let has_peers = peers_for(run).all(|name| run.peers.iter().any(|peer| peer.is_called(name)));
            !run.key.emulated && run.key.device.contains(&self.device) && is_wanted && has_peers
        };
        let (runs, wanted): (Vec<_>, _) = (history.runs().iter().filter(serves).collect(), Regex::new(&self.rows)?);
        let devices: BTreeSet<_> = runs.iter().map(|run| (&run.key.backend, &run.key.device)).collect();
        let is_one_each = devices.iter().zip(devices.iter().skip(1)).all(|(one, next)| one.0 != next.0);
        ensure!(is_one_each, "{:?} is in the name of several devices: {devices:?}", self.device);

        let names: IndexSet<_> = runs.iter().flat_map(|run| run.names()).filter(|name| wanted.is_match(name)).collect();
        let (mut rows, mut commits) = (Vec::new(), BTreeSet::new());
        for name in names {
            let mut cell = |column: &Column| {
                let own =
                    runs.iter().filter(|run| run.key.backend == column.backend && run.names().any(|own| own == name));
                // Prefer a run with its own figures, and then with the peers'. Among equals `max_by_key` takes
                // the last, which is the newest.
                let has_peers = |run: &Run| peers_for(run).all(|peer| run.of_peer(peer, name).is_some());
                let run = own.max_by_key(|run| (run.results.contains_key(name), has_peers(run)))?;
                commits.insert(in_markdown(&run.commit));
                column.cell(run, name)
            };
            let cells = columns.iter().map(|column| cell(column).unwrap_or_default());
            rows.push([in_markdown(name)].into_iter().chain(cells).collect::<Vec<_>>());
        }
        for (index, heading) in (1..).zip(self.columns.keys()) {
            ensure!(rows.iter().any(|cells| !cells[index].is_empty()), "the history has no figure for {heading:?}");
        }
        let headings = ["Case".into()].into_iter().chain(self.columns.keys().cloned()).collect();
        Ok(format!("{}\nAt commit {}.\n", markdown(headings, rows), Vec::from_iter(commits).join(" and ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{peer, run};

    fn history() -> History {
        let mut raced = run("AMD", "b", &[("x/train", 1000.0), ("x/forward", 5.0), ("y/train", 1.0)]);
        raced.peers.push(peer(&raced, &[("x/train-lfu", 2500.0)]));
        let mut later = run("AMD", "c", &[("x/train", 900.0)]);
        later.peers.push(peer(&later, &[("y/train", 1.0)]));
        History::new(vec![raced, later, run("NVIDIA", "d", &[("x/train", 1.0)])], Vec::new())
    }

    fn marker(device: &str, columns: &str) -> String {
        format!("<!-- table {{\"device\": \"{device}\", \"rows\": \"^x/\", \"columns\": {{{columns}}}}} -->\n")
    }

    #[test]
    fn a_ratio_comes_from_the_newest_run_that_has_its_peer() {
        let raced = marker("AMD", r#""FBGEMM": "wgpu wall_us of fbgemm", "Ours": "wgpu wall_us vs fbgemm""#);
        let alone = marker("AMD", r#""Ours": "wgpu wall_us", "Ceiling": "wgpu ceiling_share""#);
        let page =
            |one: &str, other: &str| format!("Before\n{raced}{one}<!-- end -->\nBetween\n{alone}{other}<!-- end -->\n");
        let expected = page(
            "| Case | FBGEMM | Ours |\n|---|---|---|\n| x/train | 2,500 | 1,000 (2.50x) |\n| x/forward |  | 5.00 |\n\nAt commit b.\n",
            "| Case | Ours | Ceiling |\n|---|---|---|\n| x/train | 900 | 50% |\n| x/forward | 5.00 | 50% |\n\nAt commit b and c.\n",
        );
        assert_eq!(fill_tables(&page("stale\n", ""), &history()).unwrap(), expected);
        assert_eq!(fill_tables(&expected, &history()).unwrap(), expected);
    }

    #[test]
    fn a_variant_that_only_python_can_run_has_a_row() {
        let mut raced = run("AMD", "b", &[("x/plain", 1.0)]);
        let python = crate::Peer {
            peer: "python".into(),
            backend: Some("wgpu".into()),
            ..peer(&raced, &[("x/plain+tower", 4.0)])
        };
        raced.peers = vec![peer(&raced, &[("x/plain+tower-lfu", 10.0)]), python];
        let page = marker("AMD", r#""Python": "wgpu wall_us of python vs fbgemm""#) + END;
        let filled = fill_tables(&page, &History::new(vec![raced], Vec::new())).unwrap();
        assert!(filled.contains("| x/plain |  |\n| x/plain+tower | 4.00 (2.50x) |\n\n"), "{filled}");
    }

    #[test]
    fn a_wrong_marker_is_an_error() {
        let ours = r#""Ours": "wgpu wall_us""#;
        for (page, why) in [
            ("Only words".into(), "no table's marker"),
            (marker("AMD", ours), "no <!-- end -->"),
            (marker("card", ours) + END, "several devices"),
            (marker("Intel", ours) + END, "no figure"),
            (marker("AMD", r#""Ours": "wgpu wal_us""#) + END, "no figure"),
            (marker("AMD", r#""Ours": "wgpu""#) + END, "BACKEND FIGURE"),
        ] {
            let error = format!("{:#}", fill_tables(&page, &history()).unwrap_err());
            assert!(error.contains(why), "{error}");
        }
    }
}
