# The `data` section of the example configs. `python -m levattn.demo.corpus` writes these files.
tokenizer: runs/stdlib/tokenizer
cache_dir: runs/stdlib/cache
shuffle: true
components:
  stdlib:
    source:
      type: url
      train_urls: [runs/stdlib/train.jsonl]
