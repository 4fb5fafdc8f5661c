//! Launches `gradient.wgsl`, which converts between a caller's tensors and the `f32` ones of the other kernels.

use hotrow_backend::{Buffer, Format, Result, kernel::ScreenGradient, records};

use super::{Enqueue, Queue, fault_of, modules, part, whole};

modules! {
    GRADIENT(ScreenParams) = [FLOATS, GRADIENT],
}

records! {
    pub struct ScreenParams {
        first_element: u32,
        elements: u32,
        format: u32,
        limit_bits: u32,
        writes: u32,
        checks: u32,
        weight_count: u32,
        may_overflow: u32,
    }
}

pub(super) fn narrow_output(
    queue: &Queue<'_, '_>,
    sums: &Buffer,
    output: &Buffer,
    format: Format,
    elements: usize,
) -> Result<()> {
    for window in queue.element_windows(elements, 1) {
        let params =
            ScreenParams { elements: window.elements.len() as u32, format: format as u32, ..ScreenParams::default() };
        let bindings = [("input", window.of(sums, 4)?), ("output", window.of(output, format.bytes())?)];
        queue.threads((GRADIENT, "narrow_output"), window.elements.len().div_ceil(2), &params, &bindings)?;
    }
    Ok(())
}

impl Enqueue for ScreenGradient {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let index = &self.index;
        let params = ScreenParams {
            format: self.format as u32,
            limit_bits: self.limit.to_bits(),
            writes: self.screened.is_some().into(),
            checks: self.report.is_some().into(),
            may_overflow: self.may_overflow.into(),
            weight_count: index.weights_start(),
            ..ScreenParams::default()
        };
        for window in queue.element_windows(index.elements, 1) {
            let params =
                ScreenParams { first_element: window.elements.start, elements: window.elements.len() as u32, ..params };
            let bindings = [
                ("input", window.of(&self.gradient, self.format.bytes())?),
                (
                    "output",
                    self.screened.as_ref().map_or(part(&index.verdict, 0..0), |screened| window.of(screened, 4))?,
                ),
                ("verdict", whole(&index.verdict)?),
            ];
            queue.threads((GRADIENT, "screen_gradient"), window.elements.len().div_ceil(4), &params, &bindings)?;
        }
        let Some(report) = &self.report else { return Ok(()) };
        let bindings =
            [("slots", whole(&index.slots)?), ("verdict", whole(&index.verdict)?), ("fault", fault_of(report)?)];
        queue.threads((GRADIENT, "screen_weights"), params.weight_count as usize, &params, &bindings)?;
        queue.threads((GRADIENT, "report_gradient"), 1, &params, &bindings)
    }
}
