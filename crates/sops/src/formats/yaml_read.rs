//! Puts a YAML file's comments back among its values. sops encrypts each comment under the map that
//! holds it.

use std::collections::VecDeque;

use serde_saphyr::granit_parser::{Event, Parser, Placement};

use crate::tree::{Document, Entry, Item};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor, Node, Value};

struct Comment {
    entry: Entry,
    column: usize,
}

struct Reader {
    /// For each line, where a list's dashes and a map's keys would start. One line may hold any number of either.
    columns: Vec<[usize; 2]>,
    comments: VecDeque<Comment>,
}

pub fn read(text: &str) -> Result<Vec<Document>, Problem> {
    let nodes = yaml::documents_with(text, Flavor::Sops)?;
    let (comments, starts) = comments_and_document_starts(text);
    let mut reader = Reader {
        columns: text.lines().map(columns).collect(),
        comments,
    };
    let mut documents = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let next = nodes
            .get(index + 1)
            .map(|next| starts[..starts.partition_point(|start| *start <= next.line)].last());
        match reader.item(node, next.flatten().copied().unwrap_or(u32::MAX), None) {
            Item::Map(entries) => documents.push(entries),
            _ => {
                return Err(Problem::new(format!(
                    "is not a SOPS file: it holds {}",
                    node.describe()
                ))
                .at_line(node.line));
            }
        }
    }
    Ok(documents)
}

fn comments_and_document_starts(text: &str) -> (VecDeque<Comment>, Vec<u32>) {
    let mut comments = VecDeque::new();
    let mut starts = Vec::new();
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let line = span.start.line() as u32;
        match event {
            Event::DocumentStart { .. } => starts.push(line),
            Event::Comment {
                value, placement, ..
            } => {
                let item = Item::comment(value, placement == Placement::Right);
                comments.push_back(Comment {
                    entry: Entry {
                        key: None,
                        line,
                        item,
                    },
                    column: span.start.col(),
                });
            }
            _ => {}
        }
    }
    (comments, starts)
}

fn columns(line: &str) -> [usize; 2] {
    let content = line.trim_start_matches(' ');
    [
        line.len() - content.len(),
        line.len() - content.trim_start_matches("- ").len(),
    ]
}

impl Reader {
    /// `end` is the line of whatever follows `node`, and `outer` the column of the collection around it.
    fn item(&mut self, node: &Node, end: u32, outer: Option<usize>) -> Item {
        match &node.value {
            Value::Scalar(scalar) => Item::Scalar(scalar.clone()),
            Value::List(items) => Item::List(self.entries(
                items.iter().map(|node| (None, node)).collect(),
                end,
                outer,
            )),
            Value::Map(map) => Item::Map(self.entries(
                map.iter().map(|(key, node)| (Some(key), node)).collect(),
                end,
                outer,
            )),
        }
    }

    fn entries(
        &mut self,
        children: Vec<(Option<&String>, &Node)>,
        end: u32,
        outer: Option<usize>,
    ) -> Vec<Entry> {
        let column = children
            .first()
            .map(|(key, first)| self.column(first.line, key.is_some()));
        let mut entries = Vec::new();
        for (index, (key, node)) in children.iter().enumerate() {
            self.take_comments(&mut entries, |comment| comment.entry.line <= node.line);
            let next = children.get(index + 1).map_or(end, |(_, next)| next.line);
            entries.push(Entry {
                key: key.cloned(),
                line: node.line,
                item: self.item(node, next, column),
            });
        }
        // A comment after the last entry belongs here if it is indented as far.
        let inside = |at: usize| {
            outer.is_none_or(|outer| at > outer && column.is_some_and(|column| at >= column))
        };
        self.take_comments(&mut entries, |comment| {
            comment.entry.line < end && inside(comment.column)
        });
        entries
    }

    fn take_comments(&mut self, entries: &mut Vec<Entry>, belongs: impl Fn(&Comment) -> bool) {
        while let Some(comment) = self.comments.pop_front_if(|comment| belongs(comment)) {
            entries.push(comment.entry);
        }
    }

    /// Where a map's keys or a list's dashes start, on the line of its first entry.
    fn column(&self, line: u32, keyed: bool) -> usize {
        self.columns
            .get(line.saturating_sub(1) as usize)
            .map_or(0, |columns| columns[usize::from(keyed)])
    }
}
