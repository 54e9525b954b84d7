# For .github/workflows in the site's repository; Forgejo and Gitea read the same format.
# It needs no key and no access to the site, so it is safe for anyone's pull request.
# Set the variable KEDGE_GIT to kedge's repository, and KEDGE_REV to the commit that the bastion runs.
name: kedge
on: pull_request
permissions:
  contents: read
jobs:
  validate:
    runs-on: ubuntu-latest
    env:
      KEDGE_GIT: ${{ vars.KEDGE_GIT }}
      KEDGE_REV: ${{ vars.KEDGE_REV }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/cache@v4
        id: cache
        with:
          path: ~/.cargo/bin/kedge
          key: kedge-${{ runner.os }}-${{ vars.KEDGE_REV }}
      - if: steps.cache.outputs.cache-hit != 'true'
        run: cargo install --locked --git "$KEDGE_GIT" --rev "$KEDGE_REV"
      - name: Say what a merge would do
        shell: bash
        run: kedge validate --base "origin/$GITHUB_BASE_REF" | tee "$GITHUB_STEP_SUMMARY"
