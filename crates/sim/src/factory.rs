//! The Image Factory: it names a schematic by the hash of its own encoding of it.

use bytes::Bytes;
use http::{Method, StatusCode, header};
use sha2::{Digest, Sha256};

use super::endpoint::Body;
use kedge_base::yaml::{self, Node, Scalar};

/// The id of the schematic that customises nothing.
pub const EMPTY_SCHEMATIC: &str =
    "376567988ad370138ad8b2698212367b8edcb69b5fd68c80be1f2ec7d603b4ba";

/// `register` hears of a schematic's id, and whether it has the guest agent.
pub fn serve(
    request: &http::Request<Bytes>,
    register: impl FnOnce(&str, bool),
) -> http::Response<Body> {
    let (status, kind, text) = match (request.method(), request.uri().path()) {
        (&Method::POST, "/schematics") => match canonical(request.body()) {
            Ok(text) => {
                let id = hex::encode(Sha256::digest(&text));
                register(&id, text.contains("- siderolabs/qemu-guest-agent\n"));
                (
                    StatusCode::CREATED,
                    "application/json",
                    serde_json::json!({ "id": id }).to_string(),
                )
            }
            Err(reason) => (StatusCode::BAD_REQUEST, "text/plain", reason),
        },
        (_, "/schematics") => (
            StatusCode::METHOD_NOT_ALLOWED,
            "text/plain",
            "Method Not Allowed".to_owned(),
        ),
        _ => (
            StatusCode::NOT_FOUND,
            "text/plain",
            "404 page not found".to_owned(),
        ),
    };
    let response = http::Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, kind);
    response
        .body(Bytes::from(text + "\n").into())
        .expect("the head is constant")
}

enum Shape {
    Text,
    Number(u32),
    Flag,
    List(&'static Shape),
    /// Written in this order.
    Fields(&'static [(&'static str, Shape)]),
    Any,
}

const TEXTS: Shape = Shape::List(&Shape::Text);
const META: Shape = Shape::Fields(&[("key", Shape::Number(255)), ("value", Shape::Text)]);
const CUSTOMIZATION: Shape = Shape::Fields(&[
    ("embeddedMachineConfiguration", Shape::Text),
    ("extraKernelArgs", TEXTS),
    ("meta", Shape::List(&META)),
    (
        "systemExtensions",
        Shape::Fields(&[("officialExtensions", TEXTS)]),
    ),
    ("bootloader", Shape::Text),
    (
        "secureboot",
        Shape::Fields(&[
            ("enrollKeys", Shape::Text),
            ("includeWellKnownCertificates", Shape::Flag),
        ]),
    ),
    (
        "diskImage",
        Shape::Fields(&[("sectorSize", Shape::Number(u32::MAX))]),
    ),
]);
const SCHEMATIC: Shape = Shape::Fields(&[
    ("owner", Shape::Text),
    (
        "overlay",
        Shape::Fields(&[
            ("image", Shape::Text),
            ("name", Shape::Text),
            ("options", Shape::Any),
        ]),
    ),
    ("customization", CUSTOMIZATION),
]);
/// Written even when empty, with what they then hold.
const ALWAYS: [(&str, &str); 5] = [
    ("customization", "{}"),
    ("image", "\"\""),
    ("name", "\"\""),
    ("key", "0"),
    ("value", "\"\""),
];

/// A value as Go's YAML library writes it: what follows its key, and the lines below.
#[derive(Default)]
struct Written {
    inline: String,
    lines: Vec<String>,
}

fn canonical(body: &[u8]) -> Result<String, String> {
    let documents = yaml::text(body)
        .and_then(yaml::documents)
        .map_err(|problem| problem.headline())?;
    let lines = write(documents.first().ok_or("EOF")?, &SCHEMATIC)?.map(|written| written.lines);
    Ok(lines
        .unwrap_or_else(|| vec!["customization: {}".to_owned()])
        .join("\n")
        + "\n")
}

/// None for an empty value.
fn write(node: &Node, shape: &Shape) -> Result<Option<Written>, String> {
    let wrong = || {
        format!(
            "line {}: cannot unmarshal {} here",
            node.line,
            node.describe()
        )
    };

    Ok(match shape {
        _ if node.is_null() => None,
        Shape::Text => Some(node.as_text().ok_or_else(wrong)?)
            .filter(|text| !text.is_empty())
            .map(write_text),
        Shape::Flag => node
            .as_scalar()
            .and_then(Scalar::as_bool)
            .ok_or_else(wrong)?
            .then(|| inline("true".into())),
        Shape::Number(most) => {
            let number = node
                .as_scalar()
                .and_then(Scalar::as_int)
                .filter(|n| (0..=i128::from(*most)).contains(n));
            Some(number.ok_or_else(wrong)?)
                .filter(|number| *number != 0)
                .map(|number| inline(number.to_string()))
        }
        Shape::List(shape) => write_list(node.as_list().ok_or_else(wrong)?, shape)?,
        Shape::Fields(fields) => {
            let map = node.as_map().ok_or_else(wrong)?;
            if let Some((key, value)) = map
                .iter()
                .find(|(key, _)| !fields.iter().any(|(name, _)| name == key))
            {
                return Err(format!(
                    "line {}: field {key} not found in the schematic",
                    value.line
                ));
            }
            write_fields(node, fields)?
        }
        Shape::Any => write_any(node)?,
    })
}

fn entries<'a>(entries: impl Iterator<Item = (&'a str, Written)>) -> Vec<String> {
    let entry = |(key, Written { inline, lines }): (&str, Written)| {
        let head = format!("{key}: {inline}").trim_end().to_owned();
        [head]
            .into_iter()
            .chain(lines.into_iter().map(|line| indent("    ", &line)))
    };
    entries.flat_map(entry).collect()
}

fn indent(prefix: &str, line: &str) -> String {
    if line.is_empty() {
        String::new()
    } else {
        format!("{prefix}{line}")
    }
}

fn write_text(text: &str) -> Written {
    let is_old_boolean =
        ["y", "n", "yes", "no", "on", "off"].contains(&text.to_lowercase().as_str());
    let starts_badly = text.starts_with(|first| " ,[]{}#&*!|>'\"%@`".contains(first))
        || ["- ", "? ", "---", "..."]
            .iter()
            .any(|start| format!("{text} ").starts_with(start));
    let (inline, lines) = if text.contains('\n') {
        let chomping = match text.len() - text.trim_end_matches('\n').len() {
            0 => "-",
            1 => "",
            _ => "+",
        };
        (
            format!("|{chomping}"),
            text.lines().map(str::to_owned).collect(),
        )
    } else if is_old_boolean
        || Scalar::plain(text).kind() != yaml::Kind::Str
        || text.contains(char::is_control)
    {
        (serde_json::Value::from(text).to_string(), Vec::new())
    } else if starts_badly
        || text.ends_with([' ', ':'])
        || text.contains(": ")
        || text.contains(" #")
    {
        (format!("'{}'", text.replace('\'', "''")), Vec::new())
    } else {
        (text.to_owned(), Vec::new())
    };
    Written { inline, lines }
}

fn inline(inline: String) -> Written {
    Written {
        inline,
        lines: Vec::new(),
    }
}

/// None without any lines.
fn block(lines: Vec<String>) -> Option<Written> {
    if lines.is_empty() {
        None
    } else {
        Some(Written {
            inline: String::new(),
            lines,
        })
    }
}

fn write_list(items: &[Node], shape: &Shape) -> Result<Option<Written>, String> {
    let mut lines = Vec::new();
    for item in items {
        let mut item = write(item, shape)?.unwrap_or_else(|| write_text(""));
        if !item.inline.is_empty() {
            item.lines.insert(0, item.inline);
        }
        for (index, line) in item.lines.iter().enumerate() {
            lines.push(indent(if index == 0 { "- " } else { "  " }, line));
        }
    }
    Ok(block(lines))
}

fn write_fields(node: &Node, fields: &[(&'static str, Shape)]) -> Result<Option<Written>, String> {
    let mut values = Vec::new();
    let mut has_value = false;
    for (name, shape) in fields {
        if let Some(field) = node.get(name)
            && let Some(value) = write(field, shape)?
        {
            has_value = true;
            values.push((*name, value));
        } else if let Some((_, zero)) = ALWAYS.iter().find(|(key, _)| key == name) {
            values.push((*name, inline(zero.to_string())));
        }
    }
    if !has_value {
        return Ok(None);
    }
    Ok(block(entries(values.into_iter())))
}

fn write_any(node: &Node) -> Result<Option<Written>, String> {
    if let Some(map) = node.as_map() {
        let mut values = std::collections::BTreeMap::new();
        for (key, node) in map {
            let value =
                write(node, &Shape::Any)?.unwrap_or_else(|| inline(node.expose_json().to_string()));
            values.insert(key.as_str(), value);
        }
        return Ok(block(entries(values.into_iter())));
    }
    match node.as_scalar() {
        Some(scalar) if scalar.kind() == yaml::Kind::Str => Ok(Some(write_text(scalar.text()))),
        Some(_) => Ok(Some(inline(node.expose_json().to_string()))),
        None => write(node, &Shape::List(&Shape::Any)),
    }
}
