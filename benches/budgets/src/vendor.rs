//! Measures what each kernel uses, by reading the log of a vendor's compiler.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use hotrow_simt::{Compiled, Compiler, Source};
use regex::Regex;

use crate::sheet::{INSTRUCTIONS, Key, Sheet};

/// One architecture.
pub struct Target {
    pub name: &'static str,
    pub wave: u32,
}

/// What a kernel was compiled for.
pub struct Launch<'a> {
    pub target: &'a Target,
    pub block_threads: u32,
}

/// A column of the budget, and how to get it from one kernel's part of the log.
pub type Column = (&'static str, fn(&str, &Launch<'_>) -> Result<u32>);

pub struct Vendor {
    /// Names the vendor in messages, and its budget's file.
    pub name: &'static str,
    pub targets: &'static [Target],
    pub open: fn(&Target) -> Result<Box<dyn Compiler>>,
    /// The options that make the compiler report resources.
    pub options: &'static [&'static str],
    /// The text before a kernel's name in the log, where that kernel's report begins.
    pub heading: &'static str,
    pub columns: &'static [Column],
    /// Counts the machine instructions of the kernel with a name.
    pub instructions: fn(&Compiled, &str) -> Result<u32>,
}

impl Vendor {
    pub fn measure(&self, sources: &dyn Fn(u32) -> Vec<Source>) -> Result<Sheet> {
        let columns = self.columns.iter().map(|(name, _)| *name).chain([INSTRUCTIONS]).map(String::from).collect();
        let mut sheet = Sheet { compiler: String::new(), columns, rows: BTreeMap::new() };
        for target in self.targets {
            let compiler = (self.open)(target)?;
            sheet.compiler = compiler.release();
            for source in sources(target.wave) {
                let module = source.label.clone();
                let measured = self.measure_module(&*compiler, target, source);
                sheet.rows.extend(measured.with_context(|| format!("{module} on {}", target.name))?);
            }
        }
        Ok(sheet)
    }

    fn measure_module(&self, compiler: &dyn Compiler, target: &Target, source: Source) -> Result<Vec<(Key, Vec<u32>)>> {
        let module = source.label.clone();
        let compiled = compiler.compile(&source, self.options)?;
        let (log, launch) = (&compiled.log, Launch { target, block_threads: source.block as u32 });
        let row = |part: &str| {
            let kernel: String = part.chars().take_while(|&letter| letter.is_alphanumeric() || letter == '_').collect();
            let figures = self.columns.iter().map(|(_, read)| read(part, &launch));
            let figures = figures.chain([(self.instructions)(&compiled, &kernel)]).collect::<Result<_>>()?;
            Ok((Key { module: module.clone(), kernel, target: target.name.into() }, figures))
        };
        let rows = log.split(self.heading).skip(1).map(row).collect::<Result<Vec<_>>>()?;
        ensure!(!rows.is_empty(), "the compiler reported no kernel: {log}");
        Ok(rows)
    }
}

/// The number in `log` that `#` stands for in the regular expression `pattern`, or `None` if nothing matches.
pub fn optional_figure(log: &str, pattern: &str) -> Result<Option<u32>> {
    let found = Regex::new(&pattern.replace('#', r"(\d+)"))?.captures(log);
    Ok(found.map(|found| found[1].parse()).transpose()?)
}

pub fn figure(log: &str, pattern: &str) -> Result<u32> {
    optional_figure(log, pattern)?.with_context(|| format!("the compiler's report has no `{pattern}`: {log}"))
}
