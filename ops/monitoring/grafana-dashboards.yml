apiVersion: 1
providers:
  - {name: coalescer, type: file, options: {path: /etc/coalescer}}
