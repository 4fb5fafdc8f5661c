//! Grouped index select.

use dlpark::DlpackElement;
use hotrow::{Element, Tensor, binding};
use pyo3::prelude::*;

use crate::{
    device::Call,
    error::{Result, invalid},
    lender::Lender,
    lent::{Lent, with_float, with_integer},
};

type Tensors<'py> = Vec<Bound<'py, PyAny>>;

#[pyfunction]
pub fn select_shapes(input_shapes: Vec<Vec<usize>>, id_shapes: Vec<Vec<usize>>) -> Result<Vec<Vec<usize>>> {
    Ok(hotrow::group_index_select_shapes(&input_shapes, &id_shapes)?)
}

fn inputs_of<'a, T>(call: &mut Call<'_, 'a>, group: &'a [Lent], name: &str) -> Result<Vec<Tensor<T>>>
where
    T: Element + DlpackElement,
{
    group.iter().enumerate().map(|(member, lent)| call.input(lent, format_args!("{name}[{member}]"))).collect()
}

fn shapes_of(group: &[Lent]) -> Vec<&[usize]> {
    group.iter().map(|lent| &lent.shape[..]).collect()
}

/// Picks rows of `values`. Given each input's `rows`, it instead takes `values` as the gradients of the picks, and sums
/// them by row.
#[pyfunction]
pub fn select<'py>(values: Tensors<'py>, ids: Tensors<'py>, rows: Option<Vec<usize>>) -> Result<Tensors<'py>> {
    let name = if rows.is_some() { "grad_group" } else { "input_group" };
    let [first, others @ ..] = &values[..] else {
        hotrow::group_index_select_shapes(&[[0]; 0], &vec![[0]; ids.len()])?;
        return Err(invalid(format!("`{name}` is empty")));
    };
    let (lender, first) = if rows.is_some() { Lender::start_backward(first) } else { Lender::start(first) }?;
    let values =
        [Ok(first)].into_iter().chain(others.iter().map(|each| lender.lend(each))).collect::<Result<Vec<_>>>()?;
    let ids = ids.iter().map(|each| lender.lend(each)).collect::<Result<Vec<_>>>()?;
    let shapes = match &rows {
        None => hotrow::group_index_select_shapes(&shapes_of(&values), &shapes_of(&ids))?,
        Some(rows) if rows.len() == values.len() && ids.len() == values.len() => {
            let shape =
                |(&rows, lent): (&usize, &Lent)| [rows].into_iter().chain(lent.shape.iter().skip(1).copied()).collect();
            rows.iter().zip(&values).map(shape).collect()
        }
        Some(_) => return Err(invalid("the groups differ in length".into())),
    };
    let (tensors, mut results) = lender.results(shapes.iter().map(|shape| (&shape[..], values[0].dtype)))?;
    lender.operator_device()?.get().call(lender.py(), lender.stream, |call| {
        with_float!(values[0], format_args!("{name}[0]"), T => with_integer!(ids[0], "indices_group[0]", I => {
            let (values, ids) = (inputs_of::<T>(call, &values, name)?, inputs_of::<I>(call, &ids, "indices_group")?);
            let results = results.iter_mut().map(|lent| call.result(lent)).collect::<Result<Vec<_>>>()?;
            Ok(match rows {
                None => binding::select_into(&values, &ids, &results),
                Some(_) => binding::select_backward_into(&values, &ids, &shapes, &results),
            }.map(drop)?)
        }))
    })?;
    Ok(tensors)
}
