//! Reads *plain weights*: a safetensors file that another program wrote, such as a PyTorch model's `state_dict`.

use bytemuck::cast_slice_mut;
use hotrow_backend::{Encoding, Key, Result, RowFormat, error};
use safetensors::Dtype;

use super::tensors::{Cursor, TensorFile};
use crate::{Contents, TableLayout, conversion::Converter};

/// Reads one table's weights, and converts them to the table's precision.
pub struct PlainWeights {
    name: String,
    encoding: Encoding,
    cursor: Cursor,
}

/// The name of each table's tensor: `NAME.weight` or `NAME`, or else the only one that ends in `.NAME.weight`. If there
/// is only one table, `weight` will do too.
pub fn find_tensors(file: &TensorFile<'_>, ours: &Contents) -> Result<Vec<String>> {
    let mut prefixed = vec![Vec::new(); ours.tables.len()];
    for name in file.metadata.offset_keys() {
        let stem = name.strip_suffix(".weight").unwrap_or_default();
        let tables = stem.match_indices('.').filter_map(|(dot, _)| ours.position_of(&stem[dot + 1..]));
        tables.for_each(|table| prefixed[table].push(name.clone()));
    }
    let find = |(TableLayout { name: table, .. }, prefixed): (&TableLayout, Vec<String>)| {
        let present =
            |names: &[&str]| names.iter().filter(|name| file.info(name).is_some()).map(|&name| name.into()).collect();
        let (weight, lone) = (format!("{table}.weight"), if ours.tables.len() == 1 { &["weight"][..] } else { &[] });
        let choices: [Vec<String>; 3] = [present(&[&weight, table]), prefixed, present(lone)];
        match &choices.into_iter().find(|names| !names.is_empty()).unwrap_or_default()[..] {
            [name] => Ok(name.clone()),
            [one, other, ..] => Err(error!(InvalidInput, "both `{one}` and `{other}` could be table {table:?}")),
            [] => Err(error!(InvalidInput, "it has no tensor for table {table:?}, such as `{weight}`")),
        }
    };
    ours.tables.iter().zip(prefixed).map(find).collect()
}

impl PlainWeights {
    /// Starts to read the tensor called `name`, which must have `table`'s shape.
    pub fn open(file: &TensorFile<'_>, name: &str, table: &TableLayout) -> Result<Self> {
        let (table_name, refuse) = (&table.name, |why: String| Err(error!(InvalidInput, "{why}")));
        let Some(tensor) = file.info(name) else { return refuse(format!("it has no `{name}`")) };
        if table.is_keyed() {
            return refuse(format!(
                "`{name}` has weights alone, and table {table_name:?} is keyed, so it needs their keys"
            ));
        }
        let (given, shape) = (&tensor.shape, [table.rows as usize, table.width as usize]);
        if *given != shape {
            return refuse(format!("`{name}` has shape {given:?}, and table {table_name:?} has {shape:?}"));
        }
        let encoding = match tensor.dtype {
            Dtype::F32 => Encoding::F32,
            Dtype::F16 => Encoding::F16,
            Dtype::BF16 => Encoding::Bf16,
            other => return refuse(format!("`{name}` is {other}, and weights must be F32, F16 or BF16")),
        };
        Ok(Self { name: name.into(), encoding, cursor: file.cursor(name, tensor.dtype, &shape)? })
    }

    /// Reads the next `ids.len()` rows into `rows`, which are packed and zeroed. `ids` only names a row in an error.
    pub fn read(&mut self, file: &TensorFile<'_>, ids: &[Key], rows: &mut [u32], format: RowFormat) -> Result<()> {
        let (width, bytes) = (format.width as usize, self.encoding.bytes(format.width as usize));
        let (mut piece, mut words) = (vec![0; ids.len() * bytes], vec![0; width]);
        self.cursor.read(file, &mut piece)?;
        let (mut converter, name, precision) = (Converter::new(self.encoding, format), &self.name, format.encoding);
        for ((given, row), id) in piece.chunks(bytes).zip(rows.chunks_mut(format.packed_pitch())).zip(ids) {
            cast_slice_mut(&mut words)[..bytes].copy_from_slice(given);
            converter.convert(&words, &mut row[..format.words() as usize]).map_err(|refusal| {
                error!(InvalidInput, "row {id} of `{name}` is {refusal} its table, which is {precision:?}")
            })?;
        }
        Ok(())
    }
}
