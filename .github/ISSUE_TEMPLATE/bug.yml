name: Bug
description: A run that trains otherwise, is slower or fails with smartpad.
body:
  - type: textarea
    id: happened
    attributes:
      label: What happened
      description: Include any traceback, and the lines of the log that start with `smartpad:`.
    validations:
      required: true
  - type: dropdown
    id: without
    attributes:
      label: Does it also happen with SMARTPAD_DISABLE=1?
      options: ["No", "Yes", "Not tried"]
    validations:
      required: true
  - type: textarea
    id: config
    attributes:
      label: Config, command and GPUs
      description: Remove tokens and other secrets first.
    validations:
      required: true
  - type: textarea
    id: compare
    attributes:
      label: compare.json
      description: "`smartpad compare config.yaml` trains 20 steps with and without smartpad, and writes this file. Attach it here."
  - type: textarea
    id: report
    attributes:
      label: smartpad_report.json
      description: A run that ends writes it into its output folder. It holds the versions, and what smartpad did and declined.
