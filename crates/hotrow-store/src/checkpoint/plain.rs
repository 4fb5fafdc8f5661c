//! Weights that something else wrote, such as a PyTorch model's `state_dict`.

use bytemuck::cast_slice_mut;
use hotrow_backend::{Encoding, Error, Result, RowFormat};
use safetensors::Dtype;

use super::tensors::{Cursor, TensorFile};
use crate::TableLayout;

/// One table's weights, on their way to its precision.
pub struct PlainWeights {
    name: String,
    encoding: Encoding,
    cursor: Cursor,
}

impl PlainWeights {
    /// Takes the tensor `NAME.weight` or `NAME`, or else the only one that ends in `.NAME.weight`. A lone table also
    /// takes `weight`.
    pub fn find(file: &TensorFile<'_>, tables: &[TableLayout], number: usize) -> Result<Self> {
        let table = &tables[number];
        let (table_name, weight) = (&table.name, format!("{}.weight", table.name));
        let mut names: Vec<_> =
            [&weight, table_name].into_iter().filter(|name| file.metadata.info(name).is_some()).cloned().collect();
        if names.is_empty() {
            let suffix = format!(".{weight}");
            names = file.metadata.offset_keys().into_iter().filter(|name| name.ends_with(&suffix)).collect();
        }
        if names.is_empty() && tables.len() == 1 {
            names.push("weight".into());
        }
        let refuse = |why: String| Err(Error::Unfit(why));
        let (name, tensor) = match (&names[..], names.first().and_then(|name| file.metadata.info(name))) {
            ([name], Some(tensor)) => (name, tensor),
            ([one, other, ..], _) => {
                return refuse(format!("both `{one}` and `{other}` could be table {table_name:?}"));
            }
            _ => return refuse(format!("it has no tensor for table {table_name:?}, such as `{weight}`")),
        };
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
        Ok(Self { name: name.clone(), encoding, cursor: file.cursor(name, tensor.dtype, &shape)? })
    }

    /// Reads the next rows, which have these ids, into zeroed packed ones.
    pub fn read(&mut self, file: &TensorFile<'_>, ids: &[u64], rows: &mut [u32], format: RowFormat) -> Result<()> {
        let (width, bytes) = (format.width as usize, self.encoding.bytes(format.width as usize));
        let (mut part, mut words, mut weights) = (vec![0; ids.len() * bytes], vec![0; width], vec![0.0; width]);
        self.cursor.read(file, &mut part)?;
        for ((given, row), id) in part.chunks(bytes).zip(rows.chunks_mut(format.packed_pitch())).zip(ids) {
            if self.encoding == format.encoding {
                cast_slice_mut(row)[..bytes].copy_from_slice(given);
                continue;
            }
            cast_slice_mut(&mut words)[..bytes].copy_from_slice(given);
            self.encoding.decode(&words, 0, &mut weights);
            if !format.encoding.holds(&weights) {
                let (name, precision) = (&self.name, format.encoding);
                return Err(Error::Unfit(format!(
                    "row {id} of `{name}` is out of the range of its table, which is {precision:?}"
                )));
            }
            format.encoding.encode(&weights, &mut row[..format.words() as usize]);
        }
        Ok(())
    }
}
