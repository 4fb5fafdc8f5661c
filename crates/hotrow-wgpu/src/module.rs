//! Assembles WGSL modules from their files, with naga saying which bindings each entry point uses.
//!
//! A pipeline that reads rows is made on demand for each precision, and `update` for each optimizer and number of
//! chunks too. All other options are parameters, so they compile nothing.

use std::fmt;

use hotrow_backend::{
    Encoding, Result, declarations,
    declarations::{ALIASES, Declarations, Field, Shape, Type},
    error,
    kernel::{Group, Located},
    records,
    records::SGD,
};
use hotrow_shaders::{File, wgsl};

use crate::{
    pages::{self, PageEntry},
    shader::{Analyzed, Resource, Shader, Source, analyze},
};

/// The most groups that one launch takes.
pub const GROUPS_A_LAUNCH: usize = 8;

records! {
    /// A word for each group of a launch. It is two vectors, because immediate parameters can have no array.
    pub struct GroupWords {
        low: [u32; 4],
        high: [u32; 4],
    }
}

impl From<[u32; GROUPS_A_LAUNCH]> for GroupWords {
    fn from(words: [u32; GROUPS_A_LAUNCH]) -> Self {
        bytemuck::cast(words)
    }
}

/// The text of one shader. WGSL has no includes, so it is Rust's declarations, `common.wgsl`, the variant's files and
/// then the module's own files, joined.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    pub name: &'static str,
    pub files: &'static [File],
    pub declarations: Declarations,
    /// Set only for a module that works on a group's rows.
    pub variant: Option<Variant>,
    /// The names of the lists of [`PageEntry`] that end its parameters, which are its first record.
    pub page_lists: &'static [&'static str],
    /// The length of each such list.
    pub pages: [usize; 2],
    /// The threads in a block, which WGSL calls a workgroup.
    pub block: usize,
}

/// What a pipeline that works on rows is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub encoding: Encoding,
    /// Whether every width is a multiple of 4, so that each chunk is whole.
    pub whole_chunks: bool,
    /// Whether every chunk starts at a multiple of 4 in the output.
    pub aligned_elements: bool,
    /// The chunks that a lane holds.
    pub held: u32,
    /// Whether a row has more chunks than its team holds.
    pub wide: bool,
    /// Whether a row's team fits in a wave, on a device with subgroup operations.
    pub in_waves: bool,
    /// Whether a forward pass has per-sample weights.
    pub weighted: bool,
    /// Whether a forward pass takes the mean.
    pub mean: bool,
    /// The kind of optimizer.
    pub rule: u32,
}

impl Variant {
    /// Takes `f32` rows of any width, one chunk a lane.
    pub const PLAIN: Self = Self {
        encoding: Encoding::F32,
        whole_chunks: false,
        aligned_elements: false,
        held: 1,
        wide: false,
        in_waves: false,
        weighted: false,
        mean: false,
        rule: SGD,
    };

    /// The variant for a kernel that has no teams, on groups of one encoding.
    pub fn of(batch: &Located, groups: &[Group]) -> Self {
        Self {
            encoding: groups[0].format().encoding,
            whole_chunks: groups.iter().all(|group| group.format().width.is_multiple_of(4)),
            aligned_elements: batch.is_aligned(),
            ..Self::PLAIN
        }
    }

    fn files(self) -> [File; 7] {
        let words = match self.encoding {
            Encoding::F32 if self.whole_chunks => wgsl::WORDS4,
            Encoding::F16 | Encoding::Bf16 if self.whole_chunks => wgsl::WORDS2,
            _ => wgsl::WORDS1,
        };
        let elements = if self.aligned_elements { wgsl::ELEMENTS4 } else { wgsl::ELEMENTS1 };
        let (threads, teams) = if self.in_waves {
            (wgsl::THREADS_WAVE, wgsl::TEAMS_WAVE)
        } else {
            (wgsl::THREADS_BLOCK, wgsl::TEAMS_BLOCK)
        };
        [wgsl::FLOATS, wgsl::ARITHMETIC, wgsl::ROWS, words, elements, threads, teams]
    }

    fn overrides(self) -> [(&'static str, f64); 6] {
        [
            ("ENCODING", f64::from(self.encoding as u32)),
            ("RULE", f64::from(self.rule)),
            ("HELD", f64::from(self.held)),
            ("WIDE", f64::from(self.wide)),
            ("WEIGHTED", f64::from(self.weighted)),
            ("MEAN", f64::from(self.mean)),
        ]
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} RULE={} HELD={}", self.encoding, self.rule, self.held)?;
        let choices = [
            (self.whole_chunks, "whole"),
            (self.aligned_elements, "aligned"),
            (self.wide, "wide"),
            (self.in_waves, "waves"),
            (self.weighted, "weighted"),
            (self.mean, "mean"),
        ];
        choices.into_iter().filter(|(is_on, _)| *is_on).try_for_each(|(_, name)| write!(formatter, " {name}"))
    }
}

impl Module {
    pub fn with(self, variant: Variant) -> Self {
        Self { variant: Some(variant), ..self }
    }

    pub fn on_pages(self, pages: [usize; 2]) -> Self {
        Self { pages, ..self }
    }

    /// Each list's name and length.
    pub fn lists(self) -> impl Iterator<Item = (&'static str, usize)> {
        self.page_lists.iter().copied().zip(self.pages)
    }

    fn expand(self, text: &str) -> String {
        pages::expand(text, |wanted| self.lists().find(|(name, _)| *name == wanted).map_or(1, |(_, length)| length))
    }

    fn shapes(self) -> Vec<&'static Shape> {
        let mut shapes = declarations!(PageEntry, GroupWords).all_shapes();
        let own = self.declarations.all_shapes().into_iter();
        shapes.extend(Vec::from_iter(own.filter(|own| shapes.iter().all(|shared| shared.name != own.name))));
        shapes
    }

    /// The lists that end a struct in WGSL, after its fields in Rust.
    fn page_lists_of(self, shape: &Shape) -> &'static [&'static str] {
        let is_params = matches!(self.declarations.records[0], Type::Record(params) if params.name == shape.name);
        if is_params { self.page_lists } else { &[] }
    }

    fn declare_struct(self, shape: &Shape) -> String {
        let declare =
            |Field { name, kind, is_atomic }: &Field| format!("    {name}: {},\n", type_name(kind, *is_atomic));
        let declare_list = |name| self.expand(&format!("#each {name}: {name}$: PageEntry,"));
        let fields = shape.fields.iter().map(declare).chain(self.page_lists_of(shape).iter().map(declare_list));
        format!("struct {} {{\n{}}}\n", shape.name, fields.collect::<String>())
    }

    fn text(self) -> String {
        let constants = self.declarations.all_constants().chain([("BLOCK", self.block as u32)]);
        let mut text: String = constants.map(|(name, value)| format!("const {name} = {value}u;\n")).collect();
        text.extend(ALIASES.iter().map(|(name, kind)| format!("alias {name} = {};\n", type_name(kind, false))));
        text.extend(self.shapes().into_iter().map(|shape| self.declare_struct(shape)));
        let shared = [wgsl::COMMON].into_iter().chain(self.variant.into_iter().flat_map(Variant::files));
        text.extend(shared.chain(self.files.iter().copied()).map(|file| self.expand(file.text)));
        text
    }

    /// Parses and validates the module, and checks that its structs are laid out as Rust's are.
    pub fn analyze(self) -> Result<Analyzed> {
        let (module, info) = analyze(self.name, &self.text(), self.in_waves())?;
        // WGSL aligns some types more strictly than Rust does, and would pad a struct to suit.
        for shape @ Shape { name, bytes, .. } in self.shapes() {
            let bytes =
                bytes + self.pages[..self.page_lists_of(shape).len()].iter().sum::<usize>() * size_of::<PageEntry>();
            let found = module.types.iter().find(|(_, found)| found.name.as_deref() == Some(name));
            if found.is_none_or(|(_, found)| found.inner.size(module.to_ctx()) as usize != bytes) {
                return Err(error!(Device, "shader `{}`: {name} is laid out differently in Rust", self.name));
            }
        }
        Ok((module, info))
    }

    pub fn in_waves(self) -> bool {
        self.variant.is_some_and(|variant| variant.in_waves) || self.files.contains(&wgsl::THREADS_WAVE)
    }

    /// One entry point of the module, given the result of [`Self::analyze`].
    pub fn shader(self, (parsed, info): &Analyzed, entry: &str) -> Result<Shader> {
        let number = parsed.entry_points.iter().position(|point| point.name == entry);
        let uses = info.get_entry_point(number.ok_or_else(|| error!(Device, "no entry point `{entry}`"))?);
        let used = parsed.global_variables.iter().filter(|(handle, _)| !uses[*handle].is_empty());
        let mut used = Vec::from_iter(used.filter_map(|(_, global)| Some((Resource::of(global)?, global.ty))));
        used.sort_by_key(|(resource, _)| resource.number);
        let params = used.iter().find(|(resource, _)| resource.source == Source::Params);
        let name = self.name.rsplit("::").next().unwrap_or(self.name).to_lowercase();
        let variant = self.variant.map(|variant| format!(" {variant}")).unwrap_or_default();
        let pages =
            if self.pages != [1; 2] { format!(" PAGES={}+{}", self.pages[0], self.pages[1]) } else { String::new() };
        Ok(Shader {
            module: name + &variant + &pages,
            entry: entry.into(),
            text: self.text(),
            overrides: self.variant.into_iter().flat_map(Variant::overrides).collect(),
            in_waves: self.in_waves(),
            immediate_bytes: 0,
            params_bytes: params.map_or(0, |(_, kind)| parsed.types[*kind].inner.size(parsed.to_ctx())),
            resources: used.into_iter().map(|(resource, _)| resource).collect(),
        })
    }
}

/// The WGSL for a type. WGSL has no 64-bit integers, so a `u64` is two words, the low one first.
fn type_name(kind: &Type, is_atomic: bool) -> String {
    match *kind {
        Type::Number("u64") if is_atomic => "array<atomic<u32>, 2>".into(),
        Type::Number("u64") => "Wide".into(),
        Type::Number(name) if is_atomic => format!("atomic<{name}>"),
        Type::Number(name) | Type::Record(&Shape { name, .. }) => name.into(),
        // A uniform can hold words side by side only as a vector.
        Type::Array(Type::Number("u32"), length @ (2 | 4)) if !is_atomic => format!("vec{length}<u32>"),
        Type::Array(element, length) => format!("array<{}, {length}>", type_name(element, is_atomic)),
        Type::Pointer { .. } | Type::Void => unreachable!("only hotrow-simt has pointers"),
    }
}
