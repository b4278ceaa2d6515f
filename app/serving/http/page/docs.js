// Without `validatorUrl: null` the page would ask swagger.io about the document.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#swagger-ui", tryItOutEnabled: true, validatorUrl: null });
