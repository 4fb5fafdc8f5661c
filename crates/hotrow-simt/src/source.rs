//! The text and macros that a compiler is given.

use std::ffi::{CString, c_char, c_int};

use hotrow_backend::{
    Result,
    declarations::{ALIASES, Declarations, Shape, Type},
    error,
};
use hotrow_shaders::simt;

use crate::{
    Compiler,
    kernels::{self, Module, Variant},
};

/// One module, with all that it is compiled from.
#[derive(Clone)]
pub struct Source {
    /// The module's file name.
    pub name: &'static str,
    /// The name, and what sets this variant apart.
    pub label: String,
    /// Threads in each of its blocks.
    pub block: usize,
    /// Its text.
    pub text: String,
    /// The name and text of each file that it may include.
    pub headers: Vec<(&'static str, String)>,
    /// Its macros, as `-D` options.
    pub defines: Vec<String>,
}

impl Source {
    pub(crate) fn new(module: &Module, variant: Variant, wave: u32) -> Self {
        let switches = module.switches.iter().copied().zip(variant);
        let sizes = [("BLOCK", module.block as u32), ("WAVE", wave)];
        let constants = module.declarations.all_constants().chain(sizes).chain(switches.clone());
        let headers =
            simt::ALL.iter().filter(|file| file.name.ends_with(".h")).map(|file| (file.name, file.text.into()));
        Self {
            name: module.file.name,
            label: switches.fold(module.file.name.into(), |label, (name, value)| format!("{label} {name}={value}")),
            block: module.block,
            text: module.file.text.into(),
            headers: headers.chain([("records.h", records_header(module.declarations))]).collect(),
            defines: constants.map(|(name, value)| format!("-D{name}={value}u")).collect(),
        }
    }

    /// As NVRTC and hiprtc take it, with the compiler's own options and then `more` ahead of its macros.
    pub fn for_c(&self, compiler: &dyn Compiler, more: &[&str]) -> Result<CSource> {
        let own = compiler.options();
        let options = own.iter().map(String::as_str).chain(more.iter().copied());
        Ok(CSource {
            name: c_string(self.name)?,
            text: c_string(&self.text)?,
            header_names: CStrings::new(self.headers.iter().map(|(name, _)| *name))?,
            headers: CStrings::new(self.headers.iter().map(|(_, text)| text.as_str()))?,
            options: CStrings::new(options.chain(self.defines.iter().map(String::as_str)))?,
        })
    }
}

/// The text of `records.h`, which declares a module's structs as Rust does.
fn records_header(declarations: Declarations) -> String {
    let aliases = ALIASES.iter().map(|(name, kind)| format!("typedef {};\n", declare(name, kind)));
    let structs = declarations.all_shapes().into_iter().map(declare_struct);
    ["#pragma once\n#include \"vendor.h\"\n".into()].into_iter().chain(aliases).chain(structs).collect()
}

/// The struct, and an assertion that the compiler has put no padding in it.
fn declare_struct(Shape { name, bytes, alignment, fields }: &Shape) -> String {
    let alignment = alignment.map_or_else(String::new, |alignment| format!("alignas({alignment}) "));
    let fields: String = fields.iter().map(|field| format!("  {};\n", declare(field.name, &field.kind))).collect();
    let check = format!("static_assert(sizeof({name}) == {bytes}, \"{name} is laid out differently in Rust\");");
    format!("struct {alignment}{name} {{\n{fields}}};\n{check}\n")
}

/// The C++ that declares `name` to be a `kind`. `vendor.h` gives the primitives their names in Rust.
fn declare(name: &str, kind: &Type) -> String {
    match *kind {
        Type::Number(kind) | Type::Record(&Shape { name: kind, .. }) => format!("{kind} {name}"),
        Type::Void => format!("void {name}"),
        Type::Array(element, length) => declare(&format!("{name}[{length}]"), element),
        Type::Pointer { to, is_mutable: true } => declare(&format!("*{name}"), to),
        Type::Pointer { to, is_mutable: false } => format!("const {}", declare(&format!("*{name}"), to)),
    }
}

/// Every module, for a device whose waves have `wave` lanes, in enough variants to reach every branch of its text.
pub fn sources(wave: u32) -> impl Iterator<Item = Source> {
    let variants =
        move |module: &'static Module| module.samples.iter().map(move |&variant| Source::new(module, variant, wave));
    kernels::ALL_MODULES.iter().copied().flatten().flat_map(variants)
}

/// A [`Source`] in C strings.
#[expect(missing_docs, reason = "the fields are those of `Source`")]
pub struct CSource {
    pub name: CString,
    pub text: CString,
    pub header_names: CStrings,
    pub headers: CStrings,
    pub options: CStrings,
}

/// An array of C strings.
pub struct CStrings {
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let strings = texts.map(c_string).collect::<Result<Vec<_>>>()?;
        Ok(Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings })
    }

    /// How many there are.
    pub fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    /// The array, for as long as `self` lives.
    pub fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}

/// Kernel text, or a kernel's name, for a vendor's library.
pub fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| error!(Device, "kernel source holds a NUL"))
}

/// A compiler's log, without the NUL that it may end in.
pub fn log_text(log: &[u8]) -> String {
    String::from_utf8_lossy(log).trim_end_matches('\0').into()
}
