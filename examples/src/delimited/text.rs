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
    Ok(LineFeeds { text, after_return: false }.chain(&b"\n"[..]))
}

/// The `csv` crate takes any line ending, but counts lines rightly only with this one.
struct LineFeeds<R> {
    text: R,
    after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.text.read(into)?, 0);
            for place in 0..count {
                let byte = into[place];
                let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
                into[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!(after_return && byte == b'\n'));
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
