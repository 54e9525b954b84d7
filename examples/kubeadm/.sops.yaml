creation_rules:
  - age: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
