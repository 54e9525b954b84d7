use std::collections::HashMap;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::{Kind, Map, Node, Scalar, Value, yaml11_boolean};
use crate::problem::Problem;

const MAX_DEPTH: usize = 100;
/// What aliases may copy in one file, counting each value as its text plus `VALUE_WEIGHT` bytes.
const MAX_ALIAS_BYTES: usize = 32 << 20;
const VALUE_WEIGHT: usize = 64;

/// Which program's YAML rules to follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavor {
    Usual,
    /// `<<` is an ordinary key.
    Sops,
    /// As helm and kubectl: `yes`, `no`, `on` and `off` are booleans.
    Kubernetes,
    /// Likewise for what a chart has rendered, where a key may repeat and the last one counts.
    Rendered,
}

/// A file's bytes as text, without the byte order mark that some editors add.
pub fn text(bytes: &[u8]) -> Result<&str, Problem> {
    let text = str::from_utf8(bytes)
        .map_err(|_| Problem::new("is not UTF-8 text").hint("save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Every document that holds something. Errors give a line and never quote a value.
pub fn documents(text: &str) -> Result<Vec<Node>, Problem> {
    documents_with(text, Flavor::Usual)
}

pub fn documents_with(text: &str, flavor: Flavor) -> Result<Vec<Node>, Problem> {
    let parser = Parser::new_from_str(text);
    let mut reader = Reader {
        parser,
        flavor,
        uses: alias_counts(text),
        anchors: HashMap::new(),
        copied: 0,
    };
    reader.stream().map_err(|problem| {
        conflict_marker(text)
            .or_else(|| pasted_space(text))
            .unwrap_or(problem)
    })
}

/// How many aliases refer to each anchor. A syntax error ends the count, and the reader then reports it.
fn alias_counts(text: &str) -> HashMap<usize, usize> {
    let mut counts = HashMap::new();
    if !text.contains('&') || !text.contains('*') {
        return counts;
    }
    for (event, _) in Parser::new_from_str(text).map_while(Result::ok) {
        if let Event::Alias { anchor_id, .. } = event {
            *counts.entry(anchor_id).or_default() += 1;
        }
    }
    counts
}

/// Roughly the bytes of memory that documents take.
pub fn weight(documents: &[Node]) -> usize {
    documents.iter().map(|document| measure(document).0).sum()
}

pub fn single_document(mut documents: Vec<Node>) -> Result<Node, Problem> {
    match documents.get(1) {
        Some(second) => Err(
            Problem::new("holds several YAML documents where one is expected").at_line(second.line),
        ),
        None => documents.pop().ok_or_else(|| Problem::new("is empty")),
    }
}

/// Text that was copied from a web page looks right, and is not.
fn pasted_space(text: &str) -> Option<Problem> {
    let is_pasted =
        |line: &str| line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}');
    let (line, _) = (1..).zip(text.lines()).find(|(_, line)| is_pasted(line))?;
    Some(
        Problem::new("has a no-break space where YAML needs a plain one")
            .at_line(line)
            .hint("type the space again"),
    )
}

pub fn conflict_marker(text: &str) -> Option<Problem> {
    let (line, _) = (1..)
        .zip(text.lines())
        .find(|(_, line)| line.starts_with("<<<<<<<"))?;
    Some(
        Problem::new("holds Git conflict markers")
            .at_line(line)
            .hint("finish the merge and commit the result"),
    )
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    flavor: Flavor,
    uses: HashMap<usize, usize>,
    /// The anchors that an alias refers to, each with its height.
    anchors: HashMap<usize, (Node, usize)>,
    copied: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, u32), Problem> {
        loop {
            let (event, span) = self
                .parser
                .next_event()
                .ok_or_else(|| Problem::new("is not valid YAML: it ends too early"))?
                .map_err(|error| {
                    Problem::new(format!("is not valid YAML: {}", error.info()))
                        .at_line(error.marker().line() as u32)
                })?;
            if !matches!(event, Event::Comment { .. } | Event::Anchor { .. }) {
                return Ok((event, span.start.line() as u32));
            }
        }
    }

    fn stream(&mut self) -> Result<Vec<Node>, Problem> {
        let mut documents = Vec::new();
        loop {
            match self.next()? {
                (Event::StreamEnd { .. }, _) => return Ok(documents),
                (event, line) if event.is_node() => {
                    let node = self.node(event, line, 0)?;
                    if !node.is_null() {
                        documents.push(node);
                    }
                }
                _ => {}
            }
        }
    }

    fn node(&mut self, event: Event<'a>, line: u32, depth: usize) -> Result<Node, Problem> {
        if depth > MAX_DEPTH {
            return Err(
                Problem::new(format!("nests deeper than {MAX_DEPTH} levels")).at_line(line),
            );
        }
        let anchor = event.anchor_id().filter(|id| *id > 0);
        let value = match event {
            Event::Scalar {
                value, style, tag, ..
            } => Value::Scalar(scalar(&value, style, tag.as_deref(), self.flavor)),
            Event::SequenceStart { .. } => Value::List(self.list(depth)?),
            Event::MappingStart { .. } => Value::Map(self.map(depth)?),
            Event::Alias { anchor_id, .. } => {
                return self
                    .alias(anchor_id, depth)
                    .map_err(|error| error.at_line(line));
            }
            _ => return Err(Problem::new("is not valid YAML: a value is missing").at_line(line)),
        };
        let node = Node { value, line };
        if let Some(id) = anchor {
            self.keep(id, &node)?;
        }
        Ok(node)
    }

    /// Charges for all of an anchor's aliases before the first copy, since nested anchors each hold a copy too.
    fn keep(&mut self, id: usize, node: &Node) -> Result<(), Problem> {
        let Some(uses) = self.uses.get(&id) else {
            return Ok(());
        };
        let (weight, height) = measure(node);
        self.copied = self.copied.saturating_add(weight.saturating_mul(*uses));
        if self.copied > MAX_ALIAS_BYTES {
            return Err(expands_too_far().at_line(node.line));
        }
        self.anchors.insert(id, (node.clone(), height));
        Ok(())
    }

    fn alias(&self, id: usize, depth: usize) -> Result<Node, Problem> {
        let (node, height) = self
            .anchors
            .get(&id)
            .ok_or_else(|| Problem::new("has an alias that refers to itself"))?;
        if depth + height > MAX_DEPTH {
            return Err(expands_too_far());
        }
        Ok(node.clone())
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Node>, Problem> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(items),
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Map, Problem> {
        let mut map = Map::new();
        loop {
            let (event, line) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return if self.flavor == Flavor::Sops {
                    Ok(map)
                } else {
                    merged(map)
                };
            }
            let key = self.node(event, line, depth + 1)?;
            let key = key
                .as_scalar()
                .ok_or_else(|| Problem::new("has a key that is not text").at_line(line))?
                .text();
            let (event, _) = self.next()?;
            let value = Node {
                line,
                ..self.node(event, line, depth + 1)?
            };
            let replaced = map.insert(key.to_owned(), value);
            if let Some(first) = replaced
                && self.flavor != Flavor::Rendered
            {
                let hint = format!("keep either this one or the one on line {}", first.line);
                return Err(Problem::new(format!("has the key `{key}` twice"))
                    .at_line(line)
                    .hint(hint));
            }
        }
    }
}

fn expands_too_far() -> Problem {
    Problem::new(format!(
        "has aliases that expand past {} MiB or {MAX_DEPTH} levels",
        MAX_ALIAS_BYTES >> 20
    ))
}

/// Resolves `<<`: the map's own keys win, then the earlier of the maps merged in.
pub fn merged(mut map: Map) -> Result<Map, Problem> {
    let Some(Node { value, line }) = map.shift_remove("<<") else {
        return Ok(map);
    };
    let sources = match value {
        Value::List(items) => items,
        single => vec![single.into()],
    };
    for source in sources {
        let Value::Map(source) = source.value else {
            return Err(Problem::new("`<<` needs a map").at_line(line));
        };
        for (key, node) in source {
            map.entry(key).or_insert(node);
        }
    }
    Ok(map)
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>, flavor: Flavor) -> Scalar {
    let typed_by_text = match tag.and_then(Tag::core_suffix) {
        Some(suffix) => suffix != "str",
        None => matches!(style, ScalarStyle::Plain { .. }),
    };
    match (flavor, yaml11_boolean(text)) {
        _ if !typed_by_text => Scalar::new(text, Kind::Str),
        (Flavor::Kubernetes | Flavor::Rendered, Some(flag)) => {
            Scalar::new(flag.to_string(), Kind::Bool)
        }
        _ => Scalar::plain(text),
    }
}

/// A node's weight in bytes, and its height in levels.
fn measure(node: &Node) -> (usize, usize) {
    let sum = |(weight, height): (usize, usize), child: (usize, usize)| {
        (weight + child.0, height.max(child.1 + 1))
    };
    match &node.value {
        Value::Scalar(scalar) => (VALUE_WEIGHT + scalar.text().len(), 0),
        Value::List(items) => items.iter().map(measure).fold((VALUE_WEIGHT, 0), sum),
        Value::Map(map) => {
            let keys: usize = map.keys().map(String::len).sum();
            map.values()
                .map(measure)
                .fold((VALUE_WEIGHT + keys, 0), sum)
        }
    }
}
