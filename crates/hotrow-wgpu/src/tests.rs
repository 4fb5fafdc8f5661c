//! Holds every shader to what all platforms need, as far as naga can tell without a vendor's compiler.

use hotrow_backend::{declarations, records};
use hotrow_shaders::wgsl;
use naga::{
    AddressSpace, BinaryOperator, Binding, BuiltIn, Expression, MathFunction, ScalarKind, Statement, TypeInner,
    back::msl,
    proc::{BoundsCheckPolicies, BoundsCheckPolicy},
};

use crate::{Shader, kernels::UPDATE, module::Module, pages, sample};

fn shaders() -> Vec<Shader> {
    sample(true).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn every_file_is_valid_within_webgpu_defaults() {
    let (shaders, limits) = (shaders(), wgpu::Limits::default());
    for file in wgsl::ALL {
        let text = pages::expand(file.text, |_| 1);
        assert!(shaders.iter().any(|shader| shader.text.contains(&text)), "{} is in no module", file.name);
    }
    // A launch takes more pages only as far as its device allows.
    for shader in shaders.into_iter().filter(|shader| !shader.module.contains("PAGES")) {
        let (module, info) = shader.specialized().unwrap();
        let used = || module.global_variables.iter().filter(|(handle, _)| !info.get_entry_point(0)[*handle].is_empty());
        let buffers = used().filter(|(_, global)| matches!(global.space, AddressSpace::Storage { .. })).count();
        assert!(buffers as u32 <= limits.max_storage_buffers_per_shader_stage, "{shader} binds too many buffers");
        let uniforms = used().filter(|(_, global)| global.space == AddressSpace::Uniform).count();
        assert!(uniforms <= 3, "{shader} has more uniforms than `storage_bindings` leaves room for");
        let shared = used().filter(|(_, global)| global.space == AddressSpace::WorkGroup);
        let bytes = shared.map(|(_, global)| module.types[global.ty].inner.size(module.to_ctx()).next_multiple_of(16));
        assert!(bytes.sum::<u32>() <= limits.max_compute_workgroup_storage_size, "{shader} shares too much memory");
    }
}

#[test]
fn all_parameters_can_be_immediate() {
    for shader in shaders() {
        let (module, _) = shader.clone().with_immediates(u32::MAX).specialized().unwrap();
        let is_immediate = module.global_variables.iter().any(|(_, global)| global.space == AddressSpace::Immediate);
        assert_eq!(is_immediate, shader.params_bytes > 0, "{shader}");
    }
}

#[test]
fn a_struct_that_wgsl_would_pad_is_refused() {
    records! {
        pub struct Misaligned {
            word: u32,
            vector: [u32; 4],
        }
    }
    let module = Module { files: &[], declarations: declarations!(Misaligned), variant: None, ..UPDATE };
    let error = module.analyze().unwrap_err().to_string();
    assert!(error.contains("Misaligned is laid out differently in Rust"), "{error}");
}

/// Metal's own compiler runs only on macOS.
#[test]
fn every_entry_point_translates_to_msl() {
    let checks = BoundsCheckPolicy::Restrict;
    let bounds_check_policies = BoundsCheckPolicies { index: checks, buffer: checks, ..Default::default() };
    let options = msl::Options { lang_version: (2, 2), bounds_check_policies, ..Default::default() };
    for shader in shaders() {
        let (module, info) = shader.specialized().unwrap();
        let (text, translated) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(translated.entry_point_names[0].is_ok() && text.contains("kernel void "), "{shader}");
    }
}

/// See `Thread` in common.wgsl.
#[test]
fn only_entry_points_are_given_the_number_of_blocks() {
    for shader in shaders() {
        let (module, _) = shader.specialized().unwrap();
        for (_, function) in module.functions.iter() {
            let has_blocks = |argument: &naga::FunctionArgument| match &module.types[argument.ty].inner {
                TypeInner::Struct { members, .. } => {
                    members.iter().any(|member| member.binding == Some(Binding::BuiltIn(BuiltIn::NumWorkGroups)))
                }
                _ => false,
            };
            assert!(!function.arguments.iter().any(has_blocks), "{:?} of {shader} takes a Thread", function.name);
        }
    }
}

/// Functions whose float arithmetic needs no `rounded`, because it is exact or only makes a guess.
const EXEMPT: [&str; 6] = ["widen", "widen_pair", "dequantized", "converts_exactly", "round_randomly", "bag_of"];

fn rounded_arguments(module: &naga::Module, block: &naga::Block) -> Vec<naga::Handle<Expression>> {
    let within = |blocks: &[&naga::Block]| blocks.iter().flat_map(|block| rounded_arguments(module, block)).collect();
    let of_statement = |statement: &Statement| match statement {
        Statement::Call { function, arguments, .. }
            if module.functions[*function].name.as_ref().is_some_and(|name| name.starts_with("rounded")) =>
        {
            arguments.clone()
        }
        Statement::Block(block) => within(&[block]),
        Statement::If { accept, reject, .. } => within(&[accept, reject]),
        Statement::Loop { body, continuing, .. } => within(&[body, continuing]),
        _ => Vec::new(),
    };
    block.iter().flat_map(of_statement).collect()
}

/// The functions of a shader in which a compiler is free to change how floats are rounded.
fn loose_functions(shader: &Shader) -> Vec<String> {
    let (module, info) = shader.specialized().unwrap();
    let helpers = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let is_loose = |(function, types): &(&naga::Function, &naga::valid::FunctionInfo)| {
        use BinaryOperator::{Add, Divide, Multiply, Subtract};
        let rounded = rounded_arguments(&module, &function.body);
        function.expressions.iter().any(|(handle, expression)| {
            let is_float = types[handle].ty.inner_with(&module.types).scalar_kind() == Some(ScalarKind::Float);
            match expression {
                Expression::Binary { op: Add | Subtract | Multiply | Divide, .. }
                | Expression::Math { fun: MathFunction::Sqrt, .. } => is_float && !rounded.contains(&handle),
                // Such as `fma` and `dot`, each of which may be one operation or several.
                Expression::Math { .. } => is_float,
                _ => false,
            }
        })
    };
    let loose = helpers.chain([(&module.entry_points[0].function, info.get_entry_point(0))]).filter(is_loose);
    loose.filter_map(|(function, _)| function.name.clone()).filter(|name| !EXEMPT.contains(&name.as_str())).collect()
}

/// See arithmetic.wgsl. Calibration has no promise of equal bits but for its bins, which its own cases check.
#[test]
fn no_sum_of_rows_is_left_to_the_compiler() {
    let mut shaders = shaders();
    shaders
        .retain(|shader| shader.text.contains(wgsl::ARITHMETIC.text) && !shader.text.contains(wgsl::CALIBRATION.text));
    for shader in &shaders {
        assert_eq!(loose_functions(shader), [""; 0], "in {shader}");
    }
    let pool = shaders.iter().find(|shader| shader.entry == "pool_long").unwrap();
    for loose in ["rounded4(sums + values * factor)", "rounded4(fma(values, vec4(factor), sums))"] {
        let text = pool.text.replace("rounded4(sums + rounded4(values * factor))", loose);
        assert_eq!(loose_functions(&Shader { text, ..pool.clone() }), ["add_product"]);
    }
}
