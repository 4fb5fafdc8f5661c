//! What a scenario should give, worked out by the f64 reference.

use super::{Edit, Scenario, Step, written};
use crate::{
    reference::{Model, Table},
    reference_keys::Keys,
};

impl Scenario {
    pub(super) fn expected(&self, initial: &[Vec<f32>]) -> Vec<Vec<f64>> {
        let table = |(number, (weights, &(_, width))): (usize, (&Vec<f32>, &(u64, usize)))| {
            let rows = Vec::from_iter(weights.chunks(width).map(|row| self.rule.new_row(row)));
            let keys = self.keyed.get(&number).map(|&rules| Keys::new(rules, rows.clone()));
            Table { learning_rate: Self::learning_rate(number).into(), rows, keys }
        };
        let mut model = Model {
            tables: initial.iter().zip(&self.tables).enumerate().map(table).collect(),
            features: self.features.clone(),
            pooling: self.pooling,
            rule: self.rule,
            max_gradient: self.max_gradient.map_or(f64::INFINITY, f64::from),
            steps: 0,
            pending: Default::default(),
            occurrences: Default::default(),
        };
        let mut results = Vec::new();
        for step in &self.steps {
            match *step {
                Step::Train(batch) => self.train(&mut model, &[batch], &mut results),
                Step::TrainCrossed(first, second) => self.train(&mut model, &[first, second], &mut results),
                Step::Accumulate { ref batches, factor, max_norm } => {
                    for batch in batches.clone() {
                        factor
                            .filter(|_| batch + 1 == batches.end)
                            .into_iter()
                            .for_each(|factor| model.scale(factor.into()));
                        let output = model.forward(&self.input(batch), true);
                        model.accumulate(&self.input(batch), &self.gradient(batch, output.len()));
                        results.push(output);
                    }
                    results.extend(max_norm.map(|max_norm| vec![model.clip(max_norm.into())]));
                    model.update();
                }
                Step::Evaluate(batch) | Step::Lookup(batch) => results.push(model.forward(&self.input(batch), false)),
                Step::Abandon(_) | Step::Flush => {}
                Step::SetRate(rate) => model.tables[0].learning_rate = rate.into(),
                Step::Edit { edit, table, ref ids } => self.edit(edit, &mut model.tables[table], ids),
            }
        }
        for (Table { rows, keys, .. }, &(_, width)) in model.tables.iter_mut().zip(&self.tables) {
            if let Some(keys) = keys {
                results.push(keys.summary());
                rows.iter_mut().enumerate().filter(|(id, _)| !keys.has(*id)).for_each(|(_, row)| row.weights.fill(0.0));
            }
            results.push(rows.iter().flat_map(|row| row.weights.clone()).collect());
            for (moment, _) in self.rule.moments(width) {
                results.push(rows.iter_mut().flat_map(|row| row.moment(moment).clone()).collect());
            }
        }
        results.push(vec![model.steps.into()]);
        results
    }

    fn train(&self, model: &mut Model, batches: &[usize], results: &mut Vec<Vec<f64>>) {
        let outputs: Vec<_> = batches.iter().map(|&batch| model.forward(&self.input(batch), true)).collect();
        results.extend_from_slice(&outputs);
        for (&batch, output) in batches.iter().zip(outputs).rev() {
            let (input, gradient) = (self.input(batch), self.gradient(batch, output.len()));
            results.extend(input.weights.is_some().then(|| model.weights_gradient(&input, &gradient)));
            model.backward(&input, &gradient);
        }
    }

    fn edit(&self, edit: Edit, Table { rows, keys, .. }: &mut Table, ids: &[u64]) {
        let (width, mut ids) = (rows[0].weights.len(), ids.to_vec());
        match (keys, edit) {
            (None, _) => {}
            (Some(keys), Edit::Weights) => keys.write(&ids, rows),
            (Some(keys), Edit::State | Edit::ResetState) => ids.retain(|&id| keys.has(id as usize)),
        }
        for (position, &id) in ids.iter().enumerate() {
            let (row, moments) = (&mut rows[id as usize], self.rule.moments(width));
            let new =
                |length| written((position + 1) * length)[position * length..].iter().map(|&new| new.into()).collect();
            match edit {
                Edit::Weights => row.weights = new(width),
                Edit::State => moments.into_iter().for_each(|(moment, length)| *row.moment(moment) = new(length)),
                Edit::ResetState => moments.into_iter().for_each(|(moment, _)| row.moment(moment).fill(0.0)),
            }
        }
    }
}
