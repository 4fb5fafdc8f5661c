//! Launches `gradient.cu`, which checks, clips and widens a caller's gradient.

use hotrow_backend::{
    Result,
    kernel::ScreenGradient,
    records,
    records::{Fault, Verdict},
};

use super::{ConstPtr, Enqueue, MutPtr, Queue, bags::weights_of, fault_of, modules, pointer, pointer_or_null};

records! {
    pub struct ScreenParams {
        gradient: ConstPtr<()>,
        weights: ConstPtr<f32>,
        screened: MutPtr<f32>,
        verdict: MutPtr<Verdict>,
        fault: MutPtr<Fault>,
        elements: u32,
        weight_count: u32,
        format: u32,
        limit: f32,
        may_overflow: u32,
        padding: u32,
    }
}

modules! {
    GRADIENT(ScreenParams),
}

impl Enqueue for ScreenGradient {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let index = &self.index;
        let mut params = ScreenParams {
            gradient: pointer(&self.gradient)?,
            weights: weights_of(index)?,
            screened: pointer_or_null(self.screened.as_ref())?,
            verdict: pointer(&index.verdict)?,
            elements: index.elements as u32,
            format: self.format as u32,
            limit: self.limit,
            may_overflow: self.may_overflow.into(),
            ..ScreenParams::default()
        };
        if let Some(report) = &self.report {
            params.fault = fault_of(report)?;
            params.weight_count = index.weights_start();
        }
        queue.threads("screen_gradient", index.elements.div_ceil(4).max(params.weight_count as usize), &params)?;
        queue.threads("report_gradient", self.report.is_some().into(), &params)
    }
}
