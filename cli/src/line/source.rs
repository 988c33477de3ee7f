//! Lines of text from a file as people save it.

use std::io::{self, BufRead, Read};

/// Room for the largest message that Service Bus takes, 100 MB, in base64.
const MAX_LINE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Utf8,
    /// What `>` writes in Windows PowerShell.
    Utf16 {
        big_endian: bool,
    },
}

/// The lines of a file that are not blank, each with its number from 1, or why it can't be read.
///
/// The file is UTF-8, or UTF-16 with a byte order mark. Lines end with LF or CRLF.
pub struct Lines<R> {
    input: R,
    encoding: Option<Encoding>,
    number: u64,
}

impl<R: BufRead> Lines<R> {
    /// The lines of `input`.
    pub fn new(input: R) -> Self {
        Self { input, encoding: None, number: 0 }
    }

    fn read_line(&mut self) -> io::Result<Option<String>> {
        let encoding = match self.encoding {
            Some(encoding) => encoding,
            // Neither byte occurs in UTF-8.
            None => *self.encoding.insert(match self.input.fill_buf()?.first() {
                Some(0xff) => Encoding::Utf16 { big_endian: false },
                Some(0xfe) => Encoding::Utf16 { big_endian: true },
                _ => Encoding::Utf8,
            }),
        };
        let mut input = self.input.by_ref().take(MAX_LINE_BYTES as u64);
        let line = match encoding {
            Encoding::Utf8 => utf8_line(&mut input)?,
            Encoding::Utf16 { big_endian } => utf16_line(&mut input, big_endian)?,
        };
        if input.limit() == 0 {
            return Err(io::Error::other(format!(
                "it is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            )));
        }
        let marked = |line: &String| {
            encoding == Encoding::Utf8 || self.number > 1 || line.starts_with('\u{feff}')
        };
        let not_text =
            || io::Error::other("it is not UTF-8 text, nor UTF-16 with a byte order mark");
        let line = line.filter(marked).ok_or_else(not_text)?;
        Ok(Some(line).filter(|line| !line.is_empty()))
    }
}

fn utf8_line(input: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    input.read_until(b'\n', &mut bytes)?;
    Ok(String::from_utf8(bytes).ok())
}

fn utf16_line(input: &mut impl BufRead, big_endian: bool) -> io::Result<Option<String>> {
    let (mut units, mut bytes) = (Vec::new(), input.bytes());
    while units.last() != Some(&u16::from(b'\n'))
        && let Some(first) = bytes.next()
    {
        let Some(second) = bytes.next() else {
            return Ok(None);
        };
        let unit = u16::from_le_bytes([first?, second?]);
        units.push(if big_endian { unit.swap_bytes() } else { unit });
    }
    Ok(String::from_utf16(&units).ok())
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = (u64, Result<String, String>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.number += 1;
            let line = match self.read_line().transpose()? {
                Ok(line) => line,
                Err(error) => return Some((self.number, Err(error.to_string()))),
            };
            // Files joined with `cat` have byte order marks on later lines too.
            let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
            if !line.trim().is_empty() {
                return Some((self.number, Ok(line.to_owned())));
            }
        }
    }
}
