name: Bug report
description: A wrong picture, an error or a crash
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you did, what you expected, and what you got. Attach the workflow, or a picture that holds it.
    validations:
      required: true
  - type: textarea
    id: check
    attributes:
      label: The self-check's table
      description: >-
        Add the node QwenBridge Check to an empty workflow, press Run and then Copy. Or run `qwenbridge check`.
        It needs no download, and the table holds no paths or names. If it does not run, paste its message.
      render: text
    validations:
      required: true
  - type: textarea
    id: files
    attributes:
      label: Model files
      description: >-
        Which files you used, and where they are from. If only one file goes wrong, add its table too:
        choose it as the node's `model_name`, or run `qwenbridge check --model FILE`.
      render: text
  - type: textarea
    id: log
    attributes:
      label: ComfyUI's log
      description: The error and the lines before it. A log may hold your user name and folders, so look through it first.
      render: text
