//! From a file's bytes to lines of text.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const GZIP_START: &[u8] = b"\x1f\x8b";

/// Its text, with a line feed at the end of every line. It is UTF-8 if the file has a byte-order mark, and else as it is.
pub fn open(path: &Path) -> io::Result<impl Read + use<>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(GZIP_START);
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes);
    // The `csv` crate takes any line ending, but counts lines rightly only with this one.
    let mut after_return = false;
    let sift = move |byte| match (std::mem::replace(&mut after_return, byte == b'\r'), byte) {
        (true, b'\n') => None,
        (_, b'\r') => Some(b'\n'),
        _ => Some(byte),
    };
    Ok(Sifted { text, sift }.chain(&b"\n"[..]))
}

/// Drops the spaces before each cell. The `csv` crate would take a quote after them for part of the cell.
pub fn without_indents(text: impl Read, delimiter: u8) -> impl Read {
    #[derive(Clone, Copy)]
    enum Place {
        Start,
        Plain,
        Quoted,
        AfterQuote,
    }
    let mut place = Place::Start;
    let sift = move |byte| {
        place = match (place, byte) {
            (Place::Quoted, b'"') => Place::AfterQuote,
            (Place::Quoted, _) | (Place::Start | Place::AfterQuote, b'"') => Place::Quoted,
            _ if byte == delimiter || byte == b'\n' => Place::Start,
            (Place::Start, b' ' | b'\t') => return None,
            _ => Place::Plain,
        };
        Some(byte)
    };
    Sifted { text, sift }
}

/// Text with each byte changed or dropped.
struct Sifted<R, F> {
    text: R,
    sift: F,
}

impl<R: Read, F: FnMut(u8) -> Option<u8>> Read for Sifted<R, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.text.read(into)?, 0);
            for place in 0..count {
                if let Some(byte) = (self.sift)(into[place]) {
                    (into[kept], kept) = (byte, kept + 1);
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
