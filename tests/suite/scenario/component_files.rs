//! A component's folder as people write it, and the mistakes that they make.

use kedge_model::Component;
use serde_json::json;

use super::Lab;
use super::lab::CLUSTER;

const FILE: &str = "k8s/app/component.yaml";
const CHART: &str = "chart: app\nrepository: https://charts.example\n";

fn lab() -> Lab {
    let mut lab = Lab::empty();
    lab.write(FILE, CHART);
    lab.write("k8s/app/version", "1.2.3\n");
    lab.write("k8s/app/values.yaml", "replicas: 2\n");
    lab.write(
        "k8s/base/component.yaml",
        "after: [app]\nnamespaceLabels: {team: base}\n",
    );
    lab.change(CLUSTER, "ha: true\n", "ha: true\ncomponents: [base, app]\n");
    lab
}

fn app(lab: &Lab) -> Component {
    lab.load().unwrap().clusters["demo"]
        .component("app")
        .unwrap()
        .clone()
}

#[tokio::test]
async fn each_mistake_names_its_place_and_its_cause() {
    let (frozen, mut said) = (lab().freezer()(), String::new());
    let with = |line: &str| (FILE, format!("{CHART}{line}\n"));
    let file = |path, text: &str| (path, text.to_owned());
    for (path, text) in [
        with("after: [base]"),
        with("after: [app]"),
        with("after: [bsae]"),
        with("namespcae: app"),
        with("namespace: My App"),
        with("manage: twice"),
        with("timeout: 10"),
        with("plainHttp: true"),
        with("credentials: {username: robot, password: in-the-clear}"),
        with("ignore: [{fields: [spec..replicas]}]"),
        with("ignore: [{}]"),
        with("manifests: {after: [k8s/app/none.yaml]}"),
        with("manifests: {after: [k8s/app/values.yaml]}"),
        with("secrets: {login: {data: {password: {secret: none}}}}"),
        with("namespace: base\nnamespaceLabels: {team: app}"),
        file(
            FILE,
            "chart: bitnami/app\nrepository: https://charts.example\n",
        ),
        file(FILE, "chart: app\n"),
        file(FILE, "chart: oci://registry.example/app:1.2.3\n"),
        file(
            FILE,
            "chart: app\nrepository: https://robot:in-the-clear@charts.example\n",
        ),
        file(FILE, "namespace: app\n"),
        file("k8s/app/version", "^1.2\n"),
        file("k8s/app/version", ""),
        file("k8s/app/version-demo", "latest\n"),
        file("k8s/app/values.yaml", "- replicas\n"),
        file("k8s/app/values.yaml", "a: 1\n b: 2\n"),
        file("k8s/app/values.sops.yaml", "password: in-the-clear\n"),
        with("namespce: apps\ntimeout: soon"),
    ] {
        let mut lab = frozen.thaw();
        lab.write(path, &text);
        let problems = lab.load().expect_err(&text).to_string();
        assert!(!problems.contains("in-the-clear"), "{problems}");
        said += &format!("{:?}\n    {problems}\n", text.trim_start_matches(CHART));
    }
    insta::assert_snapshot!(said);
}

#[tokio::test]
async fn values_merge_in_helms_way_and_a_cluster_can_pin_its_version() {
    let mut lab = lab();
    lab.write(
        "k8s/app/values.yaml",
        "a: {kept: 1, over: 1, list: [1, 2]}\nb: 1\nc: 1\nd: 1\nswitch: yes\n",
    );
    lab.write(
        "k8s/app/values-demo.yaml",
        "a: {over: 2, list: [3]}\nb: null\nc: 2\nd: 2\n",
    );
    lab.seal("k8s/app/values.sops.yaml", "c: 3\nd: 3\n");
    lab.seal("k8s/app/values-demo.sops.yaml", "d: 4\n");
    lab.write("k8s/app/version-demo", "v2.0.0-rc.1\n");
    let release = app(&lab).release.unwrap();
    let merged = json!({"a": {"kept": 1, "over": 2, "list": [3]}, "b": null, "c": 3, "d": 4, "switch": true});
    assert_eq!(
        (&*release.values, release.version.to_string()),
        (&merged, "v2.0.0-rc.1".into())
    );
}

#[tokio::test]
async fn a_file_that_is_not_read_is_warned_of() {
    let mut lab = lab();
    for name in ["values-dmeo.yaml", "version.txt", "Values.yaml"] {
        lab.write(&format!("k8s/app/{name}"), "{}\n");
    }
    let warned = lab
        .load()
        .unwrap()
        .warnings
        .into_iter()
        .filter_map(|warning| warning.file);
    assert_eq!(Vec::from_iter(warned).len(), 3);
}

#[tokio::test]
async fn files_as_editors_save_them_give_the_same_target() {
    let mut lab = lab();
    let (clean, files) = (app(&lab).target, lab.files.clone());
    let habits: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{text}"),
        |text| text.replace('\n', "\r\n"),
        |text| text.trim_end().to_owned(),
        |text| format!("# Ask before changing\n{text}\n  \n"),
    ];
    for habit in habits {
        let own = files.iter().filter(|(path, _)| path.starts_with("k8s/"));
        own.for_each(|(path, text)| lab.write(path, &habit(text)));
        assert_eq!(app(&lab).target, clean);
    }
}
