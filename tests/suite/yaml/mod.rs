mod flavors;

use kedge_base::yaml::{self, Node};
use serde_json::json;

fn read(text: &str) -> serde_json::Value {
    yaml::single_document(yaml::documents(text).unwrap())
        .unwrap()
        .expose_json()
}

fn refusal(text: &str) -> String {
    yaml::documents(text).unwrap_err().headline()
}

#[test]
fn scalars_are_typed_as_go_types_them() {
    assert_eq!(
        read("[no, on, True, 0644, 0o17, 0x1F, 1_000, 09, 1e3, '1', ~, 1.2.3, !!str 5, -x]"),
        json!([
            "no", "on", true, 420, 15, 31, 1000, 9.0, 1000.0, "1", null, "1.2.3", "5", "-x"
        ])
    );
}

#[test]
fn own_keys_win_over_merged_ones() {
    assert_eq!(
        read("a: &a {x: 1, y: 2}\r\nb: {y: 3, <<: *a}")["b"],
        json!({"x": 1, "y": 3})
    );
}

#[test]
fn refusals_name_the_line_and_the_cause() {
    assert_eq!(refusal("a: 1\nb: 2\na: 3"), "line 3: has the key `a` twice");
    assert_eq!(
        refusal("a: 1\n<<<<<<< HEAD\nb: 2\n=======\nb: 3\n>>>>>>> x"),
        "line 2: holds Git conflict markers"
    );
    assert_eq!(
        refusal("a:\u{a0}1\nb: 2"),
        "line 1: has a no-break space where YAML needs a plain one"
    );
    assert!(
        refusal(&format!("{}{}", "[".repeat(150), "]".repeat(150)))
            .contains("deeper than 100 levels")
    );
    let bomb: String = (1..12)
        .map(|n| format!("k{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)))
        .collect();
    assert!(refusal(&format!("k0: &a0 x\n{bomb}")).contains("aliases that expand past 32 MiB"));
}

#[test]
fn written_text_reads_back_the_same() {
    let long = "word ".repeat(60);
    let texts = [
        "",
        "no",
        "1.10",
        "0644",
        "1_0",
        "2024-01-02",
        "a: b",
        " x",
        "a\nb\n",
        "\n a\n\n",
        "é\t#",
        &long,
    ];
    let keyed: serde_json::Map<_, _> = texts
        .iter()
        .map(|text| (text.to_string(), json!(text)))
        .collect();
    let document = Node::from(
        json!({"texts": texts, "keyed": keyed, "rest": [1.5, -3, null, {}, [], [[true]]]}),
    );
    let documents = [document.clone(), document];
    assert_eq!(
        yaml::documents(&yaml::to_text(&documents)).unwrap(),
        documents
    );
}

#[test]
fn typed_errors_name_the_key_and_hide_the_value() {
    #[derive(Debug, serde::Deserialize, PartialEq)]
    #[serde(deny_unknown_fields)]
    struct Vm {
        contract: String,
        cores: Option<u32>,
    }
    let typed = |text| {
        yaml::typed::<Vm>(&yaml::documents(text).unwrap()[0]).map_err(|problem| problem.to_string())
    };
    assert_eq!(
        typed("contract: 1.10"),
        Ok(Vm {
            contract: "1.10".into(),
            cores: None
        })
    );
    assert_eq!(
        typed("contract: a\ncors: 1").unwrap_err(),
        "line 2: unknown key `cors` (hint: did you mean `cores`?)"
    );
    assert_eq!(
        typed("contract: a\ncores: hunter2").unwrap_err(),
        "line 2: cores: expected a whole number, found text (hint: write only digits, without quotes)"
    );
}

/// `anchors` lists inside each other, around 20,000 values.
fn nested(anchors: usize) -> String {
    let opening: String = (0..anchors).map(|number| format!("&a{number} [")).collect();
    format!(
        "a: {opening}{}{}\n",
        "1,".repeat(20_000),
        "]".repeat(anchors)
    )
}

#[test]
fn anchors_cost_only_what_their_aliases_copy() {
    assert_eq!(yaml::documents(&(nested(90) + "b: '*'")).unwrap().len(), 1);
    assert_eq!(
        read(&(nested(90) + "b: *a89"))["b"]
            .as_array()
            .unwrap()
            .len(),
        20_000
    );
    let aliases: String = (0..90).map(|number| format!("*a{number},")).collect();
    // Refused at the anchors, on the first line, before each of them holds a copy.
    assert_eq!(
        refusal(&format!("{}b: [{aliases}]", nested(90))),
        "line 1: has aliases that expand past 32 MiB or 100 levels"
    );
}

#[test]
fn an_alias_bomb_is_refused_in_every_kind_of_file() {
    let level = |n: usize| {
        format!(
            "k{n}: &a{n} {{<<: *a{0}, x: *a{0}, y: [*a{0}, *a{0}]}}\n",
            n - 1
        )
    };
    let bomb = format!(
        "k0: &a0 {{z: 'ENC[AES256_GCM,data:x]'}}\n{}",
        (1..40).map(level).collect::<String>()
    );
    assert!(kedge_sops::is_encrypted("a.yaml", bomb.as_bytes()));
    let readings = [
        yaml::Flavor::Usual,
        yaml::Flavor::Kubernetes,
        yaml::Flavor::Rendered,
    ];
    let plain = readings.map(|flavor| yaml::documents_with(&bomb, flavor));
    for outcome in plain
        .into_iter()
        .chain([kedge_sops::shape("a.yaml", bomb.as_bytes())])
    {
        assert!(outcome.is_err_and(|problem| problem.message.contains("expand past 32 MiB")));
    }
}
