operator: {replicas: 1}
