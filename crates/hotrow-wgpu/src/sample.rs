//! A sample of the shaders, for the tools that put them through each vendor's compiler.

use hotrow_backend::{
    Encoding, Result,
    records::{ADAGRAD, ADAM, PARTIAL_ROWWISE_ADAM, REGULARIZED_ADAGRAD, ROWWISE_ADAGRAD, SGD},
};

use crate::{
    kernels::{ALL_MODULES, LARGEST_BLOCK, UPDATE},
    module::{Module, Variant},
    shader::Shader,
};

/// Between them these have every file, encoding and optimizer, and each value of the other choices.
fn variants(has_waves: bool) -> [Variant; 8] {
    let usual = Variant { whole_chunks: true, aligned_elements: true, held: 2, ..Variant::PLAIN };
    [
        Variant { rule: ROWWISE_ADAGRAD, in_waves: has_waves, ..usual },
        Variant { rule: ADAM, held: 2, wide: true, weighted: true, ..Variant::PLAIN },
        Variant { rule: SGD, encoding: Encoding::F16, held: 1, ..usual },
        Variant { rule: ADAGRAD, encoding: Encoding::Bf16, weighted: true, mean: true, ..Variant::PLAIN },
        Variant { rule: REGULARIZED_ADAGRAD, encoding: Encoding::Bf16, wide: true, ..usual },
        Variant { rule: PARTIAL_ROWWISE_ADAM, encoding: Encoding::F16, in_waves: has_waves, ..Variant::PLAIN },
        Variant { encoding: Encoding::Int8, ..usual },
        Variant { encoding: Encoding::Int4, ..Variant::PLAIN },
    ]
}

/// The first variants differ in all that an entry point can depend on if it binds no page of rows. They are also made for
/// these numbers of pages.
const PAGES_OF_FIRST_VARIANTS: [[usize; 2]; 2] = [[16, 1], [4, 4]];

/// Every entry point of every module, in a few variants. Some use waves if `has_waves`.
pub fn sample(has_waves: bool) -> Result<Vec<Shader>> {
    let mut shaders = Vec::new();
    for &module in ALL_MODULES.iter().copied().flatten().filter(|module| has_waves || !module.in_waves()) {
        let is_trainable = |variant: &Variant| !matches!(variant.encoding, Encoding::Int8 | Encoding::Int4);
        let variants =
            variants(has_waves).into_iter().filter(|variant| module.name != UPDATE.name || is_trainable(variant));
        let modules = if module.variant.is_some() {
            variants.map(|variant| module.with(variant)).collect()
        } else {
            vec![module]
        };
        for (number, module) in modules.into_iter().enumerate() {
            let pages = PAGES_OF_FIRST_VARIANTS.get(number);
            shaders.extend(entry_points(module)?.into_iter().filter(|shader| pages.is_some() || binds_pages(shader)));
            if let Some(&pages) = pages.filter(|_| !module.page_lists.is_empty()) {
                // Moves also have larger blocks on a queue of their own.
                let block = if module.variant.is_none() { LARGEST_BLOCK } else { module.block };
                shaders
                    .extend(entry_points(Module { block, ..module.on_pages(pages) })?.into_iter().filter(binds_pages));
            }
        }
    }
    Ok(shaders)
}

fn binds_pages(shader: &Shader) -> bool {
    shader.resources.iter().any(|resource| matches!(&*resource.name, "page" | "weights" | "outside"))
}

fn entry_points(module: Module) -> Result<Vec<Shader>> {
    let analyzed = module.analyze()?;
    analyzed.0.entry_points.iter().map(|entry| module.shader(&analyzed, &entry.name)).collect()
}
