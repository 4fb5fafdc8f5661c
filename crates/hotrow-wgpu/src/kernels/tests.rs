//! Holds every WGSL file to naga's validator, and to the Rust side's view of its structs and constants.

use hotrow_backend::records::{CONSTANTS, SHAPES, Shape, shape};
use hotrow_shaders::wgsl;

use super::*;

const MODULES: &[(Module, &[Shape])] = &[
    (ids::CHECK, &[shape::<ids::CheckParams>()]),
    (ids::GROUP, &[shape::<ids::GroupParams>()]),
    (pool::BY_ONES, &[shape::<pool::PoolParams>()]),
    (pool::BY_FOURS, &[shape::<pool::PoolParams>()]),
    (update::BY_ONES, &[shape::<update::UpdateParams>()]),
    (update::BY_FOURS, &[shape::<update::UpdateParams>()]),
    (cache::CACHE, &[shape::<cache::CacheParams>()]),
    (transfer::TRANSFER, &[shape::<transfer::TransferParams>(), shape::<transfer::PageView>()]),
    (calibration::CALIBRATION, &[shape::<calibration::CalibrationParams>()]),
    (calibration::SEGMENTS, &[shape::<calibration::SegmentParams>()]),
    (select::BY_WORDS, &[shape::<select::SelectParams>(), shape::<select::RowWindow>()]),
    (select::BY_FOURS, &[shape::<select::SelectParams>()]),
];

fn analyzed(module: Module) -> (naga::Module, naga::valid::ModuleInfo) {
    module.analyze().unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn every_file_is_valid_within_webgpu_defaults() {
    for file in wgsl::ALL {
        assert!(MODULES.iter().any(|(module, _)| module.text().contains(file.text)), "{} is in no module", file.name);
    }
    for &(module, _) in MODULES {
        let (parsed, info) = analyzed(module);
        for (number, entry) in parsed.entry_points.iter().enumerate() {
            let storage = parsed.global_variables.iter().filter(|(handle, global)| {
                matches!(global.space, naga::AddressSpace::Storage { .. })
                    && !info.get_entry_point(number)[*handle].is_empty()
            });
            let allowed = wgpu::Limits::default().max_storage_buffers_per_shader_stage as usize;
            assert!(storage.count() <= allowed, "{} binds too many buffers", entry.name);
        }
    }
}

#[test]
fn structs_have_the_layout_that_rust_gives_them() {
    for &(module, own) in MODULES {
        let (parsed, _) = analyzed(module);
        for &(name, size, fields) in SHAPES.iter().chain(own) {
            let (_, found) = parsed.types.iter().find(|(_, found)| found.name.as_deref() == Some(name)).expect(name);
            let naga::TypeInner::Struct { members, span } = &found.inner else { panic!("{name} is not a struct") };
            let members: Vec<_> =
                members.iter().map(|member| (member.name.as_deref().unwrap(), member.offset as usize)).collect();
            assert_eq!((*span as usize, &members[..]), (size, fields), "{name}");
        }
    }
}

#[test]
fn constants_have_the_values_that_rust_gives_them() {
    let sorting = [("BLOCK", BLOCK as u32), ("TILE", ids::TILE as u32), ("DIGIT_BITS", ids::DIGIT_BITS)];
    let scanning = [("SEGMENT_TILE", calibration::SEGMENT_TILE as u32)];
    for (module, own) in [(ids::GROUP, &sorting[..]), (calibration::SEGMENTS, &scanning)] {
        let (parsed, _) = analyzed(module);
        for &(name, value) in CONSTANTS.iter().chain(own) {
            let (_, found) =
                parsed.constants.iter().find(|(_, found)| found.name.as_deref() == Some(name)).expect(name);
            let literal = naga::Expression::Literal(naga::Literal::U32(value));
            assert_eq!(parsed.global_expressions[found.init], literal, "{name}");
        }
    }
}
