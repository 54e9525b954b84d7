use std::collections::HashMap;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput};
use zeroize::Zeroizing;

use super::flavor::respell;
use super::merge::{self, Entries};
use super::{Flavor, Map, Node, Value, go_syntax};
use crate::problem::Problem;

const MAX_DEPTH: usize = 100;
/// What aliases may copy in one file, counting each value as its text plus `VALUE_WEIGHT` bytes.
const MAX_ALIAS_BYTES: usize = 32 << 20;
const VALUE_WEIGHT: usize = 64;
/// Keys count too. Four bytes of text make a value, which takes hundreds once it is read.
const MAX_VALUES: usize = 1_000_000;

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
    let mut documents = Vec::new();
    let mut copied = 0;
    for part in parts(text, flavor) {
        let read = read_part(part, flavor, &mut copied).map_err(|problem| {
            conflict_marker(part)
                .or_else(|| pasted_space(part))
                .unwrap_or(problem)
        });
        documents.extend(read?);
    }
    // Talos takes a JSON6902 patch through JSON.
    if let [operations] = &mut documents[..]
        && flavor == Flavor::Talos
        && operations.as_list().is_some()
    {
        operations.each_scalar(&mut respell);
    }
    Ok(documents)
}

/// Kubernetes cuts its text at each `---`, and reads no further than the first value of a part.
fn parts(text: &str, flavor: Flavor) -> Vec<&str> {
    if flavor != Flavor::Rendered {
        return vec![text];
    }
    let mut cuts = vec![0];
    cuts.extend(text.match_indices("\n---").map(|(at, _)| at + 1));
    cuts.push(text.len());
    let part = |cut: &[usize]| {
        let part = &text[cut[0]..cut[1]];
        part.find("\n... ").map_or(part, |end| &part[..=end])
    };
    cuts.windows(2).map(part).collect()
}

/// `copied` is what aliases have copied so far.
fn read_part(text: &str, flavor: Flavor, copied: &mut usize) -> Result<Vec<Node>, Problem> {
    let mut read = |text: &str| {
        let mut reader = Reader {
            parser: Parser::new_from_str_with_options(text, flavor.options()),
            flavor,
            uses: alias_counts(text, flavor),
            anchors: HashMap::new(),
            copied: *copied,
            values: 0,
        };
        let documents = reader.stream()?;
        *copied = reader.copied;
        Ok(documents)
    };
    if !flavor.is_go() {
        return read(text);
    }
    if !go_syntax::is_ambiguous(text) {
        match read(text) {
            Err(problem) if problem != too_many_values() => {}
            outcome => return outcome,
        }
    }
    read(&go_syntax::standardized(text, flavor)?)
}

/// How many aliases refer to each anchor. A syntax error ends the count, and the reader then reports it.
fn alias_counts(text: &str, flavor: Flavor) -> HashMap<usize, usize> {
    let mut counts = HashMap::new();
    if !text.contains('&') || !text.contains('*') {
        return counts;
    }
    let parser = Parser::new_from_str_with_options(text, flavor.options());
    for (event, _) in parser.map_while(Result::ok) {
        if let Event::Alias { anchor_id, .. } = event {
            *counts.entry(anchor_id).or_default() += 1;
        }
    }
    counts
}

/// False if the text surely means to Talos what it does by the standard, JSON6902 apart.
pub fn may_differ_for_talos(text: &str) -> bool {
    let has_quoted_merge_key = text.contains("<<\"") || text.contains("<<'");
    !text.ends_with('\n')
        || text.contains('!')
        || has_quoted_merge_key
        || go_syntax::is_ambiguous(text)
}

/// The same lines with every comment emptied, up to the first syntax error.
pub fn without_comments(text: &str) -> Result<Zeroizing<String>, Problem> {
    let text = go_syntax::standardized(text, Flavor::Talos)?;
    let mut comments: Vec<_> = Parser::new_from_str(&text)
        .map_while(Result::ok)
        .filter(|(event, _)| matches!(event, Event::Comment { .. }))
        .filter_map(|(_, span)| span.byte_range())
        .collect();
    comments.sort_by_key(|comment| comment.start);
    let mut kept = Zeroizing::new(String::with_capacity(text.len()));
    let mut start = 0;
    for comment in comments {
        // The `#` stays, or its indentation could become part of the block above it.
        kept.push_str(&text[start..=comment.start]);
        start = comment.end;
    }
    kept.push_str(&text[start..]);
    Ok(kept)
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
    values: usize,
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
        let mut has_ended = false;
        loop {
            match self.next()? {
                (Event::DocumentEnd { .. }, _) => has_ended = true,
                (
                    Event::DocumentStart {
                        explicit: false, ..
                    },
                    line,
                ) if has_ended && self.flavor == Flavor::Kubernetes => {
                    let problem = Problem::new("has text after `...`, which helm and kubectl skip");
                    return Err(problem.at_line(line).hint("put `---` in place of `...`"));
                }
                (Event::StreamEnd { .. }, _) => return Ok(documents),
                (event, line) if event.is_node() => {
                    let node = self.node(event, line, 0)?;
                    if !node.is_null() {
                        documents.push(node);
                    }
                    if self.flavor == Flavor::Rendered {
                        return Ok(documents);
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
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(too_many_values());
        }
        let anchor = event.anchor_id().filter(|id| *id > 0);
        let value = match event {
            Event::Scalar {
                value, style, tag, ..
            } => {
                let scalar = self.flavor.scalar(&value, style, tag.as_deref());
                Value::Scalar(scalar.map_err(|problem| problem.at_line(line))?)
            }
            Event::SequenceStart { .. } => Value::List(self.list(depth)?.into()),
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
                (event, line) => items.push(self.value(event, line, depth + 1)?),
            }
        }
    }

    fn value(&mut self, event: Event<'a>, line: u32, depth: usize) -> Result<Node, Problem> {
        let node = self.node(event, line, depth)?;
        self.flavor.check_value(&node).map(|()| node)
    }

    fn map(&mut self, depth: usize) -> Result<Map, Problem> {
        let mut entries = Entries::default();
        let mut merge_line = None;
        loop {
            let (event, line) = self.next()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(entries.finish());
            }
            let may_merge = self.may_merge(&event);
            let key = self.node(event, line, depth + 1)?;
            let key = self.flavor.key(&key).map_err(|it| it.at_line(line))?;
            let (event, _) = self.next()?;
            let value = Node {
                line,
                ..self.value(event, line, depth + 1)?
            };
            let first = if may_merge && key == merge::KEY {
                entries.merge(value, self.flavor)?;
                merge_line
                    .replace(line)
                    .filter(|_| !self.flavor.is_kubernetes())
            } else {
                let replaced = entries.own.insert(key.clone(), value);
                replaced.map(|first| first.line)
            };
            if let Some(first) = first
                && self.flavor != Flavor::Rendered
            {
                let hint = format!("keep either this one or the one on line {first}");
                return Err(Problem::new(format!("has the key `{key}` twice"))
                    .at_line(line)
                    .hint(hint));
            }
        }
    }

    /// To Go, a `<<` in quotes is an ordinary key.
    fn may_merge(&self, key: &Event) -> bool {
        match (self.flavor, key.tag()) {
            (Flavor::Usual, _) => true,
            (Flavor::Sops, _) => false,
            (_, Some(tag)) => tag.suffix() == "merge" || tag.original() == "!",
            (_, None) => matches!(key.scalar(), Some((_, ScalarStyle::Plain { .. }))),
        }
    }
}

fn too_many_values() -> Problem {
    Problem::new("has more than a million keys and values")
}

fn expands_too_far() -> Problem {
    Problem::new(format!(
        "has aliases that expand past {} MiB or {MAX_DEPTH} levels",
        MAX_ALIAS_BYTES >> 20
    ))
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
