//! An upload's body. pveproxy reads fields only up to the file.

use bytes::Bytes;

use super::Error;
use crate::proxmox::Section;

fn position(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes
        .windows(wanted.len())
        .position(|window| window == wanted)
}

fn attribute<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = head.split_once(&format!(" {name}=\""))?;
    Some(rest.split_once('"')?.0)
}

/// The fields, with the file's name as `filename`, and the file.
pub fn parse(content_type: &str, body: &Bytes) -> Result<(Section, Bytes), Error> {
    let malformed = || Error::new(501, "upload failed");
    let (_, boundary) = content_type
        .split_once("boundary=")
        .ok_or_else(|| Error::new(501, "upload without boundary"))?;
    let delimiter = format!("\r\n--{}", boundary.trim_matches('"'));
    let mut fields = Section::new();
    let mut rest = body.clone();
    loop {
        let head = rest.split_to(position(&rest, b"\r\n\r\n").ok_or_else(malformed)? + 4);
        let head = String::from_utf8_lossy(&head);
        let content = rest.split_to(position(&rest, delimiter.as_bytes()).ok_or_else(malformed)?);
        if let Some(name) = attribute(&head, "filename") {
            fields.insert("filename".to_owned(), name.to_owned());
            return Ok((fields, content));
        }
        let name = attribute(&head, "name").ok_or_else(malformed)?;
        fields.insert(
            name.to_owned(),
            String::from_utf8_lossy(&content).into_owned(),
        );
    }
}
