//! The checked shape of a set of tables: how their rows are numbered and grouped, and which features read them.

use std::{collections::HashMap, ops::Range};

use hotrow_backend::{
    Key, Place, Row, RowFormat,
    records::{KEYED_SLOT, TableEntry},
};
use hotrow_store::{Contents, LearningRate, Lookups};

use super::{Optimizer, Placement, Pooling, Table};
use crate::{Result, ensure, error, limits::MOST};

/// A table, and where its rows are.
#[derive(Clone)]
pub struct Entry {
    pub table: Table,
    pub group: usize,
    /// Where its rows lie among its group's. It is empty if the table is keyed.
    pub places: Range<Place>,
}

impl Entry {
    pub fn is_on_disk(&self) -> bool {
        self.table.placement == Placement::Disk
    }

    pub fn place_of(&self, key: Key) -> Place {
        self.places.start + key.0
    }
}

/// The tables that share a precision, a placement and a width, and are all keyed or not. Keyed ones share a *pool* of rows.
#[derive(Clone)]
pub struct GroupShape {
    pub placement: Placement,
    pub format: RowFormat,
    /// A pool's rows change as it grows, and only the pipeline's catalog follows them.
    pub rows: Range<Row>,
    /// For a pool, the most keys that its tables can come to have.
    most_keys: Option<u64>,
    /// Its part of [`Catalog::entries`].
    pub tables: Range<usize>,
    /// Its part of the features, in row order.
    pub features: Range<usize>,
}

impl GroupShape {
    pub fn row_count(&self) -> u64 {
        self.rows.end - self.rows.start
    }

    pub fn is_pool(&self) -> bool {
        self.most_keys.is_some()
    }

    /// The rows by which it gets its share of a cache.
    pub fn claimed_rows(&self) -> u64 {
        self.most_keys.unwrap_or(self.row_count())
    }
}

#[derive(Clone)]
pub struct Catalog {
    /// In row order.
    pub entries: Vec<Entry>,
    pub groups: Vec<GroupShape>,
    /// The entry that each feature reads, in batch order.
    pub features: Vec<usize>,
    by_name: HashMap<String, usize>,
    /// One past the last row of the last group.
    pub end_row: Row,
    pub pooling: Pooling,
    /// Whether the application changes what the tables pool.
    is_pooled_further: bool,
    padding_key: Option<i64>,
}

impl Catalog {
    /// With no `features`, each table has one, in the order given. Rows are numbered from `first_row`.
    pub fn new(
        mut tables: Vec<Table>,
        mut features: Vec<String>,
        optimizer: Option<Optimizer>,
        first_row: Row,
    ) -> Result<Self> {
        ensure!(!tables.is_empty(), InvalidInput, "there must be at least one table");
        optimizer.as_ref().map_or(Ok(()), Optimizer::check)?;
        if features.is_empty() {
            features = tables.iter().map(|table| table.name.clone()).collect();
        }
        let count = features.len().max(tables.len());
        ensure!(count <= MOST.tables, Limit, "there are {count} features or tables, and the limit is {}", MOST.tables);

        let mut catalog = Self {
            entries: Vec::new(),
            groups: Vec::new(),
            features: Vec::new(),
            by_name: HashMap::new(),
            end_row: first_row,
            pooling: Pooling::default(),
            is_pooled_further: false,
            padding_key: None,
        };
        // Pools come last, so that their growth renumbers no other row.
        tables.sort_by_key(|table| (table.is_keyed(), table.precision.encoding(), table.placement as u8, table.width));
        // The highest slots then stand for the keyed tables.
        let most_device_rows = if tables.iter().any(Table::is_keyed) { KEYED_SLOT.into() } else { MOST.device_rows };
        for table in tables {
            catalog.add(table, optimizer, most_device_rows)?;
        }
        catalog.features = features.iter().map(|name| catalog.number_of(name)).collect::<Result<_>>()?;
        let mut sorted = catalog.features.clone();
        sorted.sort_unstable();
        for (number, entry) in catalog.entries.iter().enumerate() {
            ensure!(
                sorted.binary_search(&number).is_ok(),
                InvalidInput,
                "no feature reads table {:?}",
                entry.table.name
            );
        }
        let features_before = |table: usize| sorted.partition_point(|&read| read < table);
        for group in &mut catalog.groups {
            group.features = features_before(group.tables.start)..features_before(group.tables.end);
        }
        Ok(catalog)
    }

    fn add(&mut self, table: Table, optimizer: Option<Optimizer>, most_device_rows: u64) -> Result<()> {
        table.check()?;
        let (name, number, precision) = (&table.name, self.entries.len(), table.precision);
        ensure!(
            optimizer.is_some() || table.learning_rate.is_none(),
            InvalidInput,
            "table {name:?} has a learning rate, but there is no optimizer"
        );
        ensure!(
            optimizer.is_none() || !precision.encoding().is_quantized(),
            InvalidInput,
            "table {name:?} is {precision:?}, which is for serving, so its tables take no optimizer"
        );
        let format = table.format(optimizer);
        ensure!(self.by_name.insert(name.clone(), number).is_none(), InvalidInput, "two tables are called {name:?}");
        let most_rows = if table.placement == Placement::Device { most_device_rows } else { u64::MAX };
        ensure!(
            table.rows <= most_rows,
            Limit,
            "table {name:?} has {} rows, and the limit on a device is {most_rows}",
            table.rows
        );

        let joins = |group: &GroupShape| {
            (group.placement, group.format, group.is_pool()) == (table.placement, format, table.is_keyed())
                && group.row_count() + table.rows <= most_rows
        };
        if !self.groups.last().is_some_and(joins) {
            let (placement, rows) = (table.placement, self.end_row..self.end_row);
            let most_keys = table.is_keyed().then_some(0);
            self.groups.push(GroupShape { placement, format, rows, most_keys, tables: number..number, features: 0..0 });
        }
        let group = self.groups.len() - 1;
        let shape = &mut self.groups[group];
        let mut places = Place(shape.row_count())..Place(shape.row_count() + table.rows);
        self.end_row = self.end_row + table.rows;
        if let Some(most_keys) = &mut shape.most_keys {
            *most_keys += table.key_rules.max_keys.unwrap_or(MOST.keys).min(MOST.keys);
            (places, self.end_row) = (Place(0)..Place(0), self.end_row + table.key_rules.expected_keys.unwrap_or(1));
        }
        shape.rows.end = self.end_row;
        shape.tables.end += 1;
        self.entries.push(Entry { table, group, places });
        Ok(())
    }

    /// A copy whose pools have so many rows.
    pub fn with_pools(&self, capacities: &[u64]) -> Self {
        let mut catalog = self.clone();
        catalog.end_row = self.group_rows()[self.first_pool()];
        for (pool, &rows) in catalog.groups[self.first_pool()..].iter_mut().zip(capacities) {
            pool.rows = catalog.end_row..catalog.end_row + rows;
            catalog.end_row = pool.rows.end;
        }
        catalog
    }

    /// The number of the first group that is a pool. All later ones are too.
    pub fn first_pool(&self) -> usize {
        self.groups.partition_point(|group| !group.is_pool())
    }

    pub fn pools(&self) -> &[GroupShape] {
        &self.groups[self.first_pool()..]
    }

    /// The number of the first keyed table. They are the last entries.
    pub fn first_keyed(&self) -> usize {
        self.entries.partition_point(|entry| !entry.table.is_keyed())
    }

    pub fn keyed_entries(&self) -> &[Entry] {
        &self.entries[self.first_keyed()..]
    }

    /// A table's number among the keyed ones.
    pub fn keyed_number_of(&self, name: &str) -> Result<usize> {
        let number = self.number_of(name)?.checked_sub(self.first_keyed());
        number.ok_or_else(|| error!(InvalidInput, "table {name:?} is not keyed"))
    }

    /// Each group's first row, and then [`Self::end_row`].
    pub fn group_rows(&self) -> Vec<Row> {
        self.groups.iter().map(|group| group.rows.start).chain([self.end_row]).collect()
    }

    pub fn number_of(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| error!(InvalidInput, "there is no table called {name:?}"))
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        Ok(&self.entries[self.number_of(name)?])
    }

    pub fn first_row(&self, entry: &Entry) -> Row {
        self.groups[entry.group].rows.start + entry.places.start.0
    }

    /// A table, or if it is keyed all those of its pool.
    pub fn sharing_rows_with(&self, table: usize) -> Range<usize> {
        let group = &self.groups[self.entries[table].group];
        if group.is_pool() { group.tables.clone() } else { table..table + 1 }
    }

    pub fn is_on_disk(&self, group: usize) -> bool {
        self.groups[group].placement == Placement::Disk
    }

    /// Whether a keyed table can lose keys.
    pub fn has_key_rules(&self) -> bool {
        let rules = self.keyed_entries().iter().map(|entry| entry.table.key_rules);
        rules.into_iter().any(|rules| rules.max_keys.or(rules.expire_after).is_some())
    }

    pub fn has_disk_tables(&self) -> bool {
        self.groups.iter().any(|group| group.placement == Placement::Disk)
    }

    /// The tables as a file describes them, with no step taken. `rates` has one for each entry, or none.
    pub fn contents(&self, optimizer: Option<Optimizer>, seed: u64, rates: &[LearningRate]) -> Contents {
        let mut numbers: Vec<_> = (0..self.entries.len()).collect();
        numbers.sort_unstable_by_key(|&number| &self.entries[number].table.name);
        Contents {
            seed,
            steps: 0,
            optimizer: optimizer.map(|optimizer| optimizer.kind()),
            tables: numbers.iter().map(|&number| self.entries[number].table.layout()).collect(),
            learning_rates: numbers.iter().filter_map(|&number| rates.get(number).copied()).collect(),
            built_seed: None,
            key_clock: 0,
            position: None,
            is_converted: false,
            pools: Vec::new(),
            lookups: Some(Lookups {
                features: self.features.iter().map(|&number| self.entries[number].table.name.clone()).collect(),
                pooling: (!self.is_pooled_further).then(|| self.pooling.stored()),
                padding_key: self.padding_key,
            }),
        }
    }

    /// A row, as errors name it.
    pub fn describe_row(&self, row: Row) -> String {
        match &self.entries[self.entries.partition_point(|entry| self.first_row(entry) <= row) - 1] {
            entry if entry.table.is_keyed() => "a row of a keyed table".into(),
            entry => format!("id {} of table {:?}", row - self.first_row(entry), entry.table.name),
        }
    }

    /// A group's tables, as errors name them.
    pub fn describe_group(&self, group: usize) -> String {
        match &self.entries[self.groups[group].tables.clone()] {
            [only] => format!("table {:?}", only.table.name),
            several => format!("table {:?} and the others of its width", several[0].table.name),
        }
    }

    /// What kernels are told of each table, with no learning rate or salt yet.
    pub fn table_entries(&self) -> Vec<TableEntry> {
        let entry = |(entry, number): (&Entry, u64)| {
            let first_row = if entry.table.is_keyed() { Row(number << 48) } else { self.first_row(entry) };
            TableEntry { first_row, ..TableEntry::default() }
        };
        self.entries.iter().zip(0..).map(entry).collect()
    }

    pub fn pooled_by(self, pooling: Pooling, is_pooled_further: bool, padding_key: Option<i64>) -> Result<Self> {
        let first = &self.entries[0].table;
        for table in self.entries.iter().map(|entry| &entry.table).filter(|_| pooling == Pooling::None) {
            let [one, other] = [first, table].map(|table| format!("{:?} has {}", table.name, table.width));
            let fits = table.width == first.width;
            ensure!(fits, InvalidInput, "`Pooling::None` needs one width, but table {one} and table {other}");
        }
        Ok(Self { pooling, is_pooled_further, padding_key, ..self })
    }
}
