//! Makes `docs/reference` from the schemas and the command line's own definition, and keeps it
//! current.

use std::path::Path;

use serde_json::Value;

const NOTICE: &str =
    "<!-- Generated from the source. To renew it, run `KEDGE_RENEW=1 cargo test reference`. -->\n";

#[track_caller]
fn assert_is_current(page: &str, text: &str) {
    let (path, text) = (
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("docs/reference")
            .join(page),
        format!("{NOTICE}{text}"),
    );
    if std::env::var_os("KEDGE_RENEW").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == text,
        "{page} is out of date: {NOTICE}"
    );
}

fn cell(text: &str) -> String {
    text.replace('\n', " ").replace('|', "\\|")
}

/// One kind of file. Each map of keys gets a table, under the first path that leads to it.
struct Tables<'a> {
    schema: &'a Value,
    /// Each with its heading, in order. Shared between the files, which have some in common.
    found: Vec<(String, &'a Value)>,
}

impl<'a> Tables<'a> {
    fn kind(&mut self, schema: &'a Value, path: &str) -> String {
        if let Some(name) = schema["$ref"].as_str() {
            return self.kind(
                &self.schema["definitions"][name.rsplit('/').next().unwrap()],
                path,
            );
        }
        if let Some(options) = ["anyOf", "oneOf", "allOf"]
            .iter()
            .find_map(|key| schema[key].as_array())
        {
            let kinds = options
                .iter()
                .filter(|option| option["type"] != "null")
                .map(|option| self.kind(option, path));
            return Vec::from_iter(kinds).join(" or ");
        }
        let words = schema["enum"]
            .as_array()
            .into_iter()
            .flatten()
            .chain(schema.get("const"))
            .filter_map(Value::as_str);
        let words = Vec::from_iter(words.map(|word| format!("`{word}`")));
        let kind = schema["type"]
            .as_str()
            .or(schema["type"][0].as_str())
            .unwrap();
        match (schema["title"].as_str(), kind) {
            _ if !words.is_empty() => words.join(" or "),
            (Some(title), _) => title.into(),
            (_, "array") => format!(
                "list of {}",
                self.kind(&schema["items"], &format!("{path}[]"))
            ),
            (_, "object") if schema["properties"].is_null() => {
                format!(
                    "map of {}",
                    self.kind(&schema["additionalProperties"], &format!("{path}.NAME"))
                )
            }
            (_, "object") => {
                if self.found.iter().all(|(_, known)| *known != schema) {
                    self.found.push((path.into(), schema));
                }
                let (heading, _) = self
                    .found
                    .iter()
                    .find(|(_, known)| *known == schema)
                    .unwrap();
                format!(
                    "[keys](#{})",
                    heading.to_lowercase().replace(['.', '[', ']'], "")
                )
            }
            (_, "string")
                if schema["format"]
                    .as_str()
                    .is_some_and(|format| format.starts_with("ip")) =>
            {
                "address".into()
            }
            (_, "string") => "text".into(),
            (_, "integer") => "number".into(),
            (_, other) => other.into(),
        }
    }

    fn table(&mut self, schema: &'a Value, path: &str) -> String {
        let row = |(key, property): (&String, &'a Value)| {
            let is_required = schema["required"]
                .as_array()
                .is_some_and(|keys| keys.contains(&key.as_str().into()));
            let meaning = property["description"]
                .as_str()
                .unwrap_or_else(|| panic!("{path}.{key} has no doc comment"));
            let kind = self.kind(property, &format!("{path}.{key}"));
            format!(
                "| `{key}` | {} | {}{} |\n",
                cell(&kind),
                if is_required { "**Required.** " } else { "" },
                cell(meaning)
            )
        };
        let rows: String = schema["properties"]
            .as_object()
            .unwrap()
            .iter()
            .map(row)
            .collect();
        format!("| Key | Takes | Meaning |\n|---|---|---|\n{rows}")
    }
}

#[test]
fn the_formats_page_is_current() {
    let [site, cluster, component] = kedge_spec::schemas().map(|(_, schema)| schema);
    let config = kedge_spec::schema_of::<kedge::daemon::Config>();
    let files = [
        ("A cluster's file", "cluster", &cluster),
        ("kedge.yaml", "site", &site),
        ("A component's file", "component", &component),
        ("The daemon's config", "config", &config),
    ];
    let mut page =
        "# Every key\n\n[The repository](../repository.md) says which file goes where, and how names, versions and \
        durations are written.\nA key of a VM that is left out is not managed.\n"
            .to_owned();
    let mut tables = Tables {
        schema: &site,
        found: Vec::new(),
    };
    for (title, stem, schema) in files {
        let mut done = tables.found.len();
        tables.schema = schema;
        page += &format!("\n## {title}\n\n{}", tables.table(schema, stem));
        while let Some((path, keys)) = tables.found.get(done).cloned() {
            page += &format!("\n### {path}\n\n{}", tables.table(keys, &path));
            done += 1;
        }
    }
    assert_is_current("format.md", &page);
}

fn flags(command: &clap::Command) -> String {
    let row = |flag: &clap::Arg| {
        let value = flag
            .get_value_names()
            .map_or(flag.get_id().as_str().to_uppercase(), |names| {
                names.join(" ")
            });
        let name = flag
            .get_long()
            .map(|long| format!("--{long}"))
            .or(flag.get_short().map(|short| format!("-{short}")));
        let words = name
            .into_iter()
            .chain(flag.get_action().takes_values().then_some(value));
        let mut help = flag
            .get_help()
            .unwrap_or_else(|| panic!("{flag:?} has no doc comment"))
            .to_string();
        if flag.get_action().takes_values() {
            let choices = Vec::from_iter(
                flag.get_possible_values()
                    .iter()
                    .map(|it| format!("`{}`", it.get_name())),
            );
            help.extend((!choices.is_empty()).then(|| format!(" ({})", choices.join(", "))));
            help.extend(
                flag.get_default_values()
                    .iter()
                    .map(|it| format!(" [default: {}]", it.to_string_lossy())),
            );
            help.extend(
                flag.get_env()
                    .map(|name| format!(" [or `{}`]", name.to_string_lossy())),
            );
        }
        format!(
            "| `{}` | {} |\n",
            Vec::from_iter(words).join(" "),
            cell(help.trim())
        )
    };
    match command
        .get_arguments()
        .filter(|flag| !flag.is_hide_set())
        .map(row)
        .collect::<String>()
    {
        rows if rows.is_empty() => rows,
        rows => format!("\n| Argument | Meaning |\n|---|---|\n{rows}"),
    }
}

fn section(command: &clap::Command, name: &str) -> String {
    let own = format!(
        "\n## {name}\n\n{}.\n{}",
        command.get_about().unwrap(),
        flags(command)
    );
    // The faults are many, and each is one line.
    let below = command.get_subcommands().map(|below| {
        if name.ends_with("fault") {
            let names = below.get_arguments().map(|it| {
                it.get_long().map_or(
                    format!(" {}", it.get_id().as_str().to_uppercase()),
                    |long| format!(" [--{long} …]"),
                )
            });
            format!(
                "\n- `{}{}`: {}",
                below.get_name(),
                names.collect::<String>(),
                below.get_about().unwrap()
            )
        } else {
            section(below, &format!("{name} {}", below.get_name()))
        }
    });
    own + &below.collect::<String>() + if name.ends_with("fault") { "\n" } else { "" }
}

#[test]
fn the_commands_page_is_current() {
    let kedge = kedge::cli::command();
    let sections: String = kedge
        .get_subcommands()
        .map(|it| section(it, &format!("kedge {}", it.get_name())))
        .collect();
    let opening = "# Every command\n\n[Commands and the daemon](../commands.md) has the exit codes and the JSON. These work with each:\n";
    assert_is_current(
        "commands.md",
        &format!("{opening}{}{sections}", flags(&kedge)),
    );
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let (root, link) = (
        Path::new(env!("CARGO_MANIFEST_DIR")),
        regex::Regex::new(r"\]\(([^):#]*)(?:#([^)]*))?\)").unwrap(),
    );
    let anchor = |heading: &str| {
        heading
            .trim()
            .to_lowercase()
            .replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "")
            .replace(' ', "-")
    };
    let pages = crate::process::files_under(&root.join("docs"))
        .into_iter()
        .map(|(path, _)| path.into());
    let pages = pages
        .chain(["README.md", "CONTRIBUTING.md", "examples/README.md"].map(|page| root.join(page)));
    let mut broken = Vec::new();
    for page in pages.filter(|page| page.extension().is_some_and(|ending| ending == "md")) {
        for found in link.captures_iter(&std::fs::read_to_string(&page).unwrap()) {
            let target = if found[1].is_empty() {
                page.clone()
            } else {
                page.with_file_name("").join(&found[1])
            };
            let text = std::fs::read_to_string(&target).unwrap_or_default();
            let mut anchors = text
                .lines()
                .filter(|line| line.starts_with('#'))
                .map(|line| anchor(line.trim_start_matches('#')));
            let is_there = target.exists()
                && found
                    .get(2)
                    .is_none_or(|wanted| anchors.any(|own| own == wanted.as_str()));
            broken.extend((!is_there).then(|| format!("{}: {}", page.display(), &found[0])));
        }
    }
    assert_eq!(broken, [""; 0]);
}
